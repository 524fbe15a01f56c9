"""A client for the `/retrieve` endpoint of Search-R1's retrieval server."""

from typing import Any

from marl.data.corpus import parse_passage_row
from marl.errors import Outage, UserError
from marl.network.http_client import parse_service_url, request_json
from marl.records import Passage


async def search_remote(url: str, queries: list[str], top_k: int) -> list[list[Passage]]:
    """Return the server's `top_k` passages for each query. If `url` has no path, `/retrieve` is used."""
    endpoint_url = parse_service_url(url)
    if endpoint_url.path == "/":
        endpoint_url = endpoint_url.copy_with(path="/retrieve")
    # Some versions of the server fail unless scores are requested.
    body = {"queries": queries, "topk": top_k, "return_scores": True}
    response = await request_json("POST", str(endpoint_url), json=body)
    try:
        return [[_parse_hit(hit) for hit in hits] for _, hits in zip(queries, response["result"], strict=True)]
    except (AttributeError, KeyError, TypeError, ValueError, UserError):
        raise Outage("The response from search.url lacks a list of documents per query under `result`.") from None


def _parse_hit(hit: Any) -> Passage:
    """Convert a hit to a passage. A hit is a document, or an object with `document` and `score`."""
    document = hit.get("document", hit)
    if isinstance(document, str):
        document = {"contents": document}
    passage = parse_passage_row(document)
    return Passage(passage.id, passage.title, passage.text, float(hit.get("score") or 0))
