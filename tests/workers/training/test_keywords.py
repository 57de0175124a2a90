import json

import numpy as np
import pytest

from scenetag.pipeline.errors import ScenetagError
from scenetag.workers.training.keywords.datasets import read_labeled_photos
from scenetag.workers.training.keywords.evaluate import Verdicts, summarize_verdicts
from scenetag.workers.training.keywords.fitting import fit_probe
from tests.support.commands import Commands
from tests.support.samples import encode_image, open_sample, write_files

SUBJECTS = {"cat.png": "tabby", "coffee.png": "espresso"}
VOCABULARY = "animal\n  ~tabby\n  ~parrot\ndrink\n  ~espresso\n  ~beer\n"


def test_leave_one_out_scores_equal_refitting_without_the_photo():
    rng = np.random.default_rng(0)
    embeddings, targets = rng.normal(size=(20, 4)).astype("f4"), rng.random((20, 3), "f4")
    weight, bias, _ = fit_probe(embeddings[1:], targets[1:])
    assert fit_probe(embeddings, targets)[2][0] == pytest.approx(embeddings[0] @ weight.T + bias, abs=1e-4)


def test_verdict_summary_counts_confirmed_wrong_and_unjudged_tags():
    verdicts = [Verdicts(correct=["Dog", "pet"], incorrect=["cat", "pet"]), Verdicts(correct=["sky"], incorrect=[])]
    summary = summarize_verdicts([["dog", "pet", "cat", "sofa"], ["sea"]], verdicts)
    expected = {"tags": 2.5, "confirmed": 1.0, "right_of_judged": 66.7, "unjudged": 40.0, "none_confirmed": 50.0}
    assert expected.items() <= summary.items()


@pytest.mark.parametrize(("text", "message"), [('{"a.jpg": {"tag": []}}', r"at a\.jpg\.tag"), ("{,", "not valid JSON")])
def test_invalid_labels_file_is_refused_with_its_cause(tmp_path, text, message):
    write_files(tmp_path, {"a.jpg": b"", "labels.json": text.encode()})
    with pytest.raises(ScenetagError, match=message):
        read_labeled_photos([tmp_path], None)


def test_head_trained_on_a_custom_vocabulary_names_held_out_crops(tmp_path):
    files, labels = {"vocabulary.txt": VOCABULARY.encode()}, {}
    for name, tag in SUBJECTS.items():
        image = open_sample(name)
        crops = [encode_image(image.crop((12 * step, 6 * step, *image.size))) for step in range(6)]
        files |= {f"training/{tag}{step}.jpg": crops[step] for step in range(5)} | {f"held/{tag}/0.jpg": crops[5]}
        labels |= {f"{tag}{step}.jpg": {"tags": [tag]} for step in range(5)}
    write_files(tmp_path, {**files, "training/labels.json": json.dumps(labels).encode()})
    commands = Commands(tmp_path, SCENETAG_THREADS=1)
    commands("train", "keywords", "training", "--vocabulary", "vocabulary.txt", "--out", "mine")
    *_, total = commands.json("eval", "keywords", "held", SCENETAG_KEYWORDS_MODEL="mine")
    assert (total["photos"], total["own_name"]) == (2, 100)
