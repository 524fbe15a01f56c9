import pytest

from marl.config.team import ChatConfig
from marl.inference.chat_tokenizer import ChatTokenizer


@pytest.fixture(scope="session")
def chat(model):
    """The tiny model's tokenizer, with its chat template."""
    return ChatTokenizer(model())


@pytest.fixture(scope="session")
def plain_text_chat(model):
    """The tiny model's tokenizer, which formats messages as plain text."""
    return ChatTokenizer(model(), ChatConfig(plain=True))
