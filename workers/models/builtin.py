"""The names of the built-in models. Imports nothing, so that `scenetag --help` can list them."""

# The module of each model that defines `build_spec(settings) -> ModelSpec`.
SPEC_MODULES = {
    "scenes": "scenetag.workers.models.scenes.spec",
    "objects": "scenetag.workers.models.objects.spec",
    "search": "scenetag.workers.models.siglip.spec",
}
BUILTIN_MODEL_NAMES = tuple(SPEC_MODULES)
