import pytest

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.tags.vocabulary import read_vocabulary

OUTLINE = """# Animals
animal: fauna
  pet
  ~dog +pet: doggy, hound
    ~beagle
  ~!primate
  ~crane (bird)
"""


def parse_outline(tmp_path, text):
    (tmp_path / "vocabulary.txt").write_bytes(text.encode())
    return read_vocabulary(tmp_path / "vocabulary.txt")


def test_outline_gives_parents_synonyms_senses_and_flags(tmp_path):
    vocabulary = parse_outline(tmp_path, OUTLINE)
    assert vocabulary.ancestors["beagle"] == ("dog", "animal", "pet")
    assert [vocabulary.find_tag(name) for name in ("Doggy", "dog", "cat")] == ["dog", "dog", None]
    assert vocabulary.entries["crane"].sense == "bird"
    assert [tag for tag, entry in vocabulary.entries.items() if entry.excludes_people] == ["primate"]
    assert [tag for tag, entry in vocabulary.entries.items() if not entry.is_rival] == ["animal", "pet"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + OUTLINE.replace("\n", "\r\n\r\n"),
        OUTLINE.replace("  ", "\t"),
        OUTLINE.upper().replace("\n", "  \n"),
        OUTLINE.replace("~", "~ ").replace("+", "+ ").replace(":", " :"),
    ],
)
def test_editor_variants_give_the_same_entries(tmp_path, text):
    assert parse_outline(tmp_path, text).entries == parse_outline(tmp_path, OUTLINE).entries


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (OUTLINE + "hound", "line 8: 'hound' is also on line 4"),
        (OUTLINE + "cat +feline", "line 8: the parent 'feline' is not a tag"),
        (OUTLINE + "cat, kitten", "line 8: expected"),
        ("a +b\n  b", "is its own ancestor"),
        ("# empty", "has 0 tags"),
    ],
)
def test_invalid_outline_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ScenetagError, match=message):
        parse_outline(tmp_path, text)
