"""A `verifiers` harness for tasks without tools. Unlike the `null` harness, it starts no process for a turn."""

from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.runtimes import ProgramResult

__all__ = ["ChatHarness"]  # `verifiers` finds a plugin's class here.


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """Sends the conversation to the rollout's interception server, which records the reply."""

    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> ProgramResult:
        """Request one reply. The parameters are those of `Harness.launch`."""
        system_prompt, prompt = self.resolve_prompt(data)
        messages: list[dict[str, Any]] = [{"role": "system", "content": system_prompt}] if system_prompt else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        else:
            messages += map(message_to_wire, prompt or ())
        headers = {"Authorization": f"Bearer {secret}"}
        async with (
            aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as session,
            session.post(f"{endpoint}/chat/completions", json={"model": ctx.model, "messages": messages}) as response,
        ):
            body = await response.text()
        # As in the `null` harness, a full context ends the run, which is then scored.
        is_finished = response.ok or "context_length_exceeded" in body
        return ProgramResult(0, "", "") if is_finished else ProgramResult(1, "", body)
