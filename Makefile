# Any Python 3, only to install uv. uv then finds or downloads the version in .python-version.
PYTHON ?= python3
BIN := .venv/bin
UV := .uv/bin/uv
TEST_PROGRAMS := redis-server minio-server exiftool docker-compose seaweedfs curl
override PHOTOS := $(value PHOTOS)
export PHOTOS
# Packages are installed without bytecode. Unless the first import may write it, each import recompiles torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint setup bench recreate-venv

# PHOTOS is passed in the environment, which preserves spaces and quotes. scenetag expands a leading ~.
run: .venv/product
	@test -n "$$PHOTOS" || { echo "Name a directory or bucket: make run PHOTOS=~/Pictures" >&2; exit 2; }
	@$(BIN)/scenetag run "$$PHOTOS" || test $$? -eq 3

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup .venv/peers/ready
	@$(BIN)/python -m benchmarks.throughput $(ARGS)

setup: .venv/tools .venv/servers/ready

# From another directory, because pyenv's python3 fails here unless pyenv has the version in .python-version.
.uv/ready:
	cd / && $(PYTHON) -m venv --clear "$$OLDPWD/.uv"
	.uv/bin/python -m pip install --quiet --only-binary :all: 'uv>=0.14.1'
	@touch $@

# .venv is recreated unless it was created in this directory for this Python, and its last installation completed.
VENV_IDENTITY := pwd -P | cat - .python-version
VENV_IS_VALID := $(shell test -x $(BIN)/python -a ! -e .venv/installing && $(VENV_IDENTITY) | cmp -s - .venv/identity && echo 1)

.venv/identity: $(if $(VENV_IS_VALID),,recreate-venv) | .uv/ready
	rm -rf .venv
	$(UV) venv --quiet .venv
	@$(VENV_IDENTITY) > $@

define install-editable
@touch .venv/installing
$(UV) pip install --python $(BIN)/python --editable '$(1)'
@rm .venv/installing
endef

.venv/product: pyproject.toml .venv/identity
	$(call install-editable,.)
	@touch $@

.venv/tools: pyproject.toml .venv/identity
	$(call install-editable,.[dev])
	@touch $@ .venv/product

.venv/servers/ready: Makefile .venv/identity | .venv/tools
	rm -rf $(@D)
	$(BIN)/python -P pipeline/db/embedded/conda_installer.py --progress $(@D) $(TEST_PROGRAMS)
	@touch $@

# Ray and ONNX Runtime have no wheels for Python 3.15. The libraries that both sides use have the same versions.
.venv/peers/ready: benchmarks/requirements.txt .venv/tools
	rm -rf $(@D)
	$(UV) venv --quiet --no-project --python 3.14 $(@D)
	$(UV) pip freeze --python $(BIN)/python --exclude-editable > $(@D)/versions.txt
	$(UV) pip install --python $(@D)/bin/python -r $< -r pyproject.toml --constraints $(@D)/versions.txt
	pwd -P > $(@D)/lib/python3.14/site-packages/scenetag.pth
	@touch $@
