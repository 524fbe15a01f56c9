import asyncio

import pytest

from marl import Config, UserError
from marl.config import load_config
from marl.rollout.tool_setup import check_tools
from marl.tools.factory import has_tools
from tests.marl.tools.conftest import make_tools_config


def test_shorthand_merges_with_overrides_and_null_removes_a_tool(tmp_path):
    overrides = ["tools.a.rate=2", "tools.web=null", "tools.python.timeout=3"]
    config = make_tools_config({"a": "m.py:f", "web": "web"}, *overrides)
    assert config.model_dump(exclude_defaults=True)["tools"] == {
        "a": {"use": "m.py:f", "rate": 2},
        "python": {"use": "python", "timeout": 3},
    }
    assert Config.model_validate(config.model_dump()) == config
    (tmp_path / "base.yaml").write_text("model: m\ntools: {a: m.py:f}")
    assert load_config({"base": tmp_path / "base.yaml", "tools": {"a": {"rate": 2}}}).tools["a"] == config.tools["a"]
    assert not has_tools(make_tools_config({"a": None}))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tools.pyton={}", "must be search, web, scholar, fetch, python, mcp or file.py:function"),
        ("tools.web.topk=3", "Did you mean tools.web.top_k"),
        ("tools.python.top_k=3", "python has no setting `top_k`"),
        ("tools.a=mcp", "either `command` or `url`"),
        ("tools.web.url=http://me:s3cret@site.test", "holds a credential"),
        ("tools.web.key_env=s3cret", "not their values"),
        ("tools.fetch.allow=[inside]", "tools.fetch.allow"),
        ("tools.web=web", "tools.web.url.*SERPER_API_KEY"),
        ("tools.search.rate=1", "search.corpus"),
        ("tools.a=missing.py:f", "no file"),
        ("tools.a=math:pi", "not a function"),
    ],
)
def test_invalid_setting_is_reported_without_secrets(override, message):
    with pytest.raises(UserError, match=message) as exc_info:
        check_tools(make_tools_config({}, override), None, local=True)
    assert "s3cret" not in str(exc_info.value)


def test_only_user_functions_are_checked_when_tools_run_on_other_nodes(monkeypatch):
    monkeypatch.setenv("PATH", "")
    check_tools(make_tools_config({"python": {}, "web": {}}), None, local=False)
    with pytest.raises(UserError, match="bubblewrap"):
        check_tools(make_tools_config({"python": {}}), None, local=True)
    with pytest.raises(UserError, match="no file"):
        check_tools(make_tools_config({"a": "missing.py:f"}), None, local=False)


def test_function_is_cached_only_on_request(create_executor):
    executor = create_executor(uncached="uuid:uuid4", cached={"use": "uuid:uuid4", "cache": True})

    async def count_distinct_results(name):
        return len({(await executor.call((name, {}))).result for _ in range(3)})

    assert asyncio.run(count_distinct_results("cached")) == 1
    assert asyncio.run(count_distinct_results("uncached")) == 3
