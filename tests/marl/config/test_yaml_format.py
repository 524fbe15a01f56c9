"""Numbers and aliases in config files."""

import pytest
import yaml

from marl import UserError
from marl.config import load_config
from marl.config.yaml_format import format_yaml

HEADER = "model: unused\nworkflow: a:b\nroles: {a: {}}\n"


def load_text(tmp_path, text):
    (tmp_path / "my.yaml").write_text(text)
    return load_config(tmp_path / "my.yaml")


def test_numbers_are_read_as_people_write_them_and_survive_being_stored(tmp_path):
    options = "{rate: 1e-3, sizes: [2E5, 010, 08], text: '1e-3', code: '010', time: 1:30, day: 2026-01-02}"
    config = load_text(tmp_path, f"{HEADER}seed: 010\ntrain.lr: 1e-3\nrun.dir: 1e-3\noptions: {options}\n")
    assert (config.seed, config.train.lr, config.run.dir) == (10, 0.001, "1e-3")
    expected = {
        "rate": 0.001,
        "sizes": [2e5, 10, 8],
        "text": "1e-3",
        "code": "010",
        "time": "1:30",
        "day": "2026-01-02",
    }
    assert config.options == expected
    text = format_yaml(config.model_dump(mode="json", exclude_defaults=True))
    assert load_text(tmp_path, text).options == yaml.safe_load(text)["options"] == expected


def test_aliases_expand_up_to_a_limit(tmp_path):
    def format_aliases(depth):
        lines = [f"  a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 10)}]" for level in range(depth)]
        return "\n".join([f"{HEADER}options:", "  a0: &a0 x", *lines])

    assert load_text(tmp_path, format_aliases(2)).options["a2"] == [["x"] * 10] * 10
    for text in (format_aliases(12), f"{HEADER}options: &cycle {{a: *cycle}}"):
        with pytest.raises(UserError, match="aliases expand to more than 1,000,000"):
            load_text(tmp_path, text)
