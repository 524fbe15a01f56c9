"""The `web`, `scholar` and `fetch` tools."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from marl.config.credentials import get_required_env
from marl.config.tools import ToolConfig
from marl.errors import BadCall, Outage, UserError
from marl.network.http_client import request_json
from marl.records import Passage
from marl.text.unicode import replace_surrogates
from marl.tools.web.fetch import PageFetcher

SERPER_URL = "https://google.serper.dev"
SERPER_SNIPPET_FIELDS = ("publicationInfo", "date", "snippet")
MAX_QUERY_LENGTH = 400
RETRYABLE_STATUSES = (400, 408, 429)
"""Includes 400, so that one query that the search engine rejects does not stop the run."""
TOOL_DESCRIPTIONS = {"web": "Searches the web.", "scholar": "Searches scientific papers."}


@dataclass(frozen=True)
class SearchHit:
    """One result from a web search engine."""

    url: str
    title: str
    snippet: str


SearchBackend = Callable[[str], Awaitable[list[SearchHit]]]


def create_fetch_tool(fetcher: PageFetcher) -> Callable[..., Any]:
    """Return a tool function that downloads one page."""

    # The docstring and the parameter name are part of the model's prompt.
    async def fetch_url(url: str) -> list[Passage]:
        """Reads the web page or PDF at an address."""
        return [await fetcher.fetch_page(url.strip().partition("\n")[0].strip("<> "))]

    return fetch_url


def create_web_search_tool(config: ToolConfig, setting: str, fetcher: PageFetcher | None) -> Callable[..., Any]:
    """Return a tool function that queries SearXNG if `config.url` is set, and otherwise Serper.

    The text of each result is its snippet, followed by the text of its page if `fetcher` can download it.
    """
    backend = _create_searxng_backend(config, setting) if config.url else _create_serper_backend(config, setting)

    async def search_web(query: str) -> list[Passage]:
        query = " ".join(query.split())[:MAX_QUERY_LENGTH]
        if not query:
            raise BadCall("The query is empty.")
        hits_by_url = {hit.url: hit for hit in await backend(query) if hit.url}
        passages = [Passage(hit.url, hit.title, hit.snippet) for hit in hits_by_url.values()][: config.top_k]
        return await _append_page_texts(passages, fetcher) if fetcher and passages else passages

    search_web.__doc__ = TOOL_DESCRIPTIONS[config.use]
    return search_web


async def _append_page_texts(passages: list[Passage], fetcher: PageFetcher) -> list[Passage]:
    """Append each page's text to its snippet where possible. Raise `Outage` only if every download raised one."""
    outages: list[Outage] = []

    async def append_page_text(passage: Passage) -> Passage:
        try:
            page = await fetcher.fetch_page(passage.id)
        except Outage as outage:
            outages.append(outage)
            return passage
        except BadCall:
            return passage
        return replace(passage, text=f"{passage.text}\n{page.text}".strip())

    results = await asyncio.gather(*map(append_page_text, passages))
    if len(outages) == len(passages):
        raise outages[0]
    return results


def _create_serper_backend(config: ToolConfig, setting: str) -> SearchBackend:
    """Return a function that searches Google or Google Scholar through Serper's API."""
    key_variable = config.key_env or "SERPER_API_KEY"
    api_key = get_required_env(key_variable, f"Without a SearXNG server in {setting}.url, {setting}")
    url = f"{SERPER_URL}/{'scholar' if config.use == 'scholar' else 'search'}"

    async def search_serper(query: str) -> list[SearchHit]:
        body = {"q": query, "num": max(10, config.top_k)}
        headers = {"X-API-KEY": api_key}
        response = await request_json("POST", url, json=body, headers=headers, retryable_statuses=RETRYABLE_STATUSES)
        if isinstance(response, dict) and not response.keys() & {"organic", "error", "message"}:
            return []  # Serper may omit the list when there are no results.
        return [
            SearchHit(
                url=_join_fields(row, "pdfUrl") or _join_fields(row, "link"),
                title=_join_fields(row, "title"),
                snippet=_join_fields(row, *SERPER_SNIPPET_FIELDS),
            )
            for row in _get_result_rows(response, "organic", url)
        ]

    return search_serper


def _create_searxng_backend(config: ToolConfig, setting: str) -> SearchBackend:
    """Return a function that queries the SearXNG server at `config.url`."""
    url = f"{str(config.url).rstrip('/').removesuffix('/search')}/search"
    headers = {"Authorization": f"Bearer {get_required_env(config.key_env, setting)}"} if config.key_env else {}
    category = "science" if config.use == "scholar" else "general"

    async def search_searxng(query: str) -> list[SearchHit]:
        # In SearXNG's query syntax, these prefixes select an engine, a language or a timeout, or cause a redirect.
        query = re.sub(r"(?<!\S)[!:<]+", "", query).strip()
        if not query:
            return []
        params = {"q": query, "format": "json", "categories": category}
        try:
            response = await request_json(
                "GET", url, params=params, headers=headers, retryable_statuses=RETRYABLE_STATUSES
            )
        except UserError as error:
            raise UserError(f"{error} SearXNG needs `json` under search.formats in its settings.yml.") from None
        rows = _get_result_rows(response, "results", url)
        unresponsive_engines = response.get("unresponsive_engines")
        if not rows and unresponsive_engines:
            raise Outage(f"{url} returned no results and has unresponsive engines: {str(unresponsive_engines)[:300]}.")
        return [
            SearchHit(
                url=_join_fields(row, "pdf_url") or _join_fields(row, "url"),
                title=_join_fields(row, "title"),
                snippet=_join_fields(row, "content"),
            )
            for row in rows
        ]

    return search_searxng


def _get_result_rows(response: Any, key: str, url: str) -> list[dict[str, Any]]:
    """Return `response[key]`. Raise `Outage` unless it is a list of objects."""
    rows = response.get(key) if isinstance(response, dict) else None
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise Outage(f"The response from {url} has no list named `{key}`.")
    return rows


def _join_fields(row: dict[str, Any], *keys: str) -> str:
    """Join the non-empty values of `keys` in `row` with newlines."""
    return replace_surrogates("\n".join(str(row[key]) for key in keys if row.get(key)))
