"""Applies a chat template as `apply_chat_template` does, but without its overhead.

For a short conversation, that method spends four times as long on copying and checking its inputs as on the template.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from jinja2 import Template
from jinja2.runtime import Context


class CompiledTemplate(NamedTuple):
    """A template in transformers' sandbox, with the variables that are the same for every conversation."""

    template: Template
    constants: dict[str, Any]

    def render_text(self, **variables: Any) -> str:
        """Like `Template.render`, which would merge the environment's globals again."""
        template = self.template
        context = Context(template.environment, self.constants | variables, template.name, template.blocks)
        return "".join(template.root_render_func(context))


class TemplateRenderer:
    """Renders conversations with the chat template of `tokenizer`. `options` are keywords of `apply_chat_template`."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._templates: dict[bool, CompiledTemplate | None] = {}
        """The templates for conversations with and without tools, which can differ."""

    def __reduce__(self) -> tuple[Any, ...]:
        return TemplateRenderer, (self._tokenizer, self._options)  # A compiled template cannot be pickled.

    def render_messages(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None, has_generation_prompt: bool
    ) -> str:
        """Return the text of `messages`. transformers renders any with tool calls, whose arguments it sanitizes."""
        has_tools = tools is not None
        if has_tools not in self._templates:
            self._templates[has_tools] = self._compile_template(tools)
        template = self._templates[has_tools]
        if template and messages and not any("tool_calls" in message for message in messages):
            return template.render_text(messages=messages, tools=tools, add_generation_prompt=has_generation_prompt)
        return self._tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=has_generation_prompt, **self._options
        )

    def _compile_template(self, tools: list[dict[str, Any]] | None) -> CompiledTemplate | None:
        """Return the template, or None if the tokenizer's class or an option needs `apply_chat_template` itself."""
        from transformers.utils import chat_template_utils

        apply_chat_template = self._tokenizer.apply_chat_template
        options = dict(self._options)
        source = options.pop("chat_template", None)
        compile_source = getattr(chat_template_utils, "_compile_jinja_template", None)
        is_overridden = apply_chat_template.__qualname__ != "PreTrainedTokenizerBase.apply_chat_template"
        if (
            compile_source is None
            or is_overridden
            or options.keys() & inspect.signature(apply_chat_template).parameters
        ):
            return None
        template = compile_source(self._tokenizer.get_chat_template(source, tools))
        constants = {**template.globals, "documents": None, **self._tokenizer.special_tokens_map, **options}
        return CompiledTemplate(template, constants)
