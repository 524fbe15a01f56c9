import json
from urllib.parse import parse_qs, urlsplit

import pytest

from marl import BadCall, Outage, Passage, UserError
from tests.marl.tools.conftest import call_tool
from tests.mock_server import hang_until_shutdown, make_article_html, make_pdf, make_response


@pytest.fixture
def serper_server(server, monkeypatch):
    """The mock server, configured as Serper's API."""
    monkeypatch.setattr("marl.tools.web.search.SERPER_URL", server.url)
    monkeypatch.setenv("SERPER_API_KEY", "SECRET")
    return server


def test_serper_results_include_page_text_or_fall_back_to_snippets(serper_server, create_executor):
    base_url = serper_server.hostname_url
    rows = [{"title": name, "link": f"{base_url}/{name}", "snippet": f"Of {name}."} for name in "aabcd"]
    serper_server.set_route("/search", make_response({"organic": rows}))
    serper_server.set_route("/a", make_response(make_article_html("A", "All of a.")))
    serper_server.set_route("/c", hang_until_shutdown)
    executor = create_executor(web={"allow": ["127.0.0.1"], "top_k": 3, "timeout": 6})

    passages = call_tool(executor, "web", query=' "a"\n b ')

    assert [(passage.id[-1], passage.title) for passage in passages] == [("a", "a"), ("b", "b"), ("c", "c")]
    assert passages[0].text.startswith("Of a.\n")
    assert passages[0].text.endswith("All of a.")
    assert [passage.text for passage in passages[1:]] == ["Of b.", "Of c."]
    search_request, *page_requests = serper_server.request_log
    assert search_request.headers["X-API-KEY"] == "SECRET"
    assert json.loads(search_request.body)["q"] == '"a" b'
    assert all("SECRET" not in str(request.headers) for request in page_requests)


def test_serper_response_without_results_is_an_outage_only_with_an_error(serper_server, create_executor):
    serper_server.set_route("/search", make_response({"searchParameters": {"q": "qzx"}, "credits": 1}))
    assert call_tool(create_executor(web={}), "web", query="qzx") == ()
    serper_server.set_route("/search", make_response({"message": "Something broke"}))
    with pytest.raises(Outage, match="no list named `organic`"):
        call_tool(create_executor(web={}), "web", query="qzx")


def test_exhausted_serper_credits_stop_the_run_without_retries(serper_server, create_executor):
    serper_server.set_route("/search", make_response({"message": "Not enough credits", "statusCode": 400}, 400))
    with pytest.raises(UserError, match="Not enough credits"):
        call_tool(create_executor(web={}), "web", query="qzx")
    assert len(serper_server.request_log) == 1


def test_scholar_prefers_the_pdf_url(serper_server, create_executor):
    base_url = serper_server.hostname_url
    row = {"title": "Towns", "link": f"{base_url}/paywall", "pdfUrl": f"{base_url}/pdf", "publicationInfo": "Dor, 2020"}
    serper_server.set_route("/scholar", make_response({"organic": [row]}))
    serper_server.set_route("/pdf", make_response(make_pdf("Belmar is old."), Content_Type="application/pdf"))
    passages = call_tool(create_executor(scholar={"allow": ["127.0.0.1"]}), "scholar", query="towns")
    assert passages == (Passage(f"{base_url}/pdf", "Towns", "Dor, 2020\nBelmar is old."),)


@pytest.mark.parametrize(("use", "category"), [("web", "general"), ("scholar", "science")])
def test_searxng_needs_no_key_and_query_operators_are_stripped(server, create_executor, use, category):
    page_url = f"{server.hostname_url}/a"
    server.set_route("/search", make_response({"results": [{"url": page_url, "title": "A", "content": None}]}))
    executor = create_executor(find={"use": use, "url": f"{server.url}/", "max_chars": 0})
    assert call_tool(executor, "find", query="!!g :fr a&b=北") == (Passage(page_url, "A", ""),)
    (request,) = server.request_log
    params = parse_qs(urlsplit(request.path).query)
    assert params == {"q": ["g fr a&b=北"], "format": ["json"], "categories": [category]}
    for query in (" ", "\ud800"):
        with pytest.raises(BadCall):
            call_tool(executor, "find", query=query)


def test_non_public_result_is_not_fetched_by_default(server, create_executor):
    server.set_route("/search", make_response({"results": [{"url": f"{server.hostname_url}/a", "content": "Of a."}]}))
    passages = call_tool(create_executor(web={"url": server.url}), "web", query="a")
    assert [passage.text for passage in passages] == ["Of a."]
    assert len(server.request_log) == 1


@pytest.mark.parametrize(
    ("responder", "error_type", "message"),
    [
        (make_response({"results": [], "unresponsive_engines": [["google", "CAPTCHA"]]}), Outage, "CAPTCHA"),
        (make_response({"error": "x"}), Outage, "no list named `results`"),
        (make_response([]), Outage, "no list named `results`"),
        (make_response("Invalid query", 400), Outage, "Invalid query"),
        (make_response(status=403), UserError, "search.formats"),
    ],
)
def test_backend_failure_is_not_an_empty_result(server, create_executor, responder, error_type, message):
    server.set_route("/search", responder)
    executor = create_executor(web={"url": server.url})
    with pytest.raises(error_type, match=message):
        call_tool(executor, "web", query="a")
    server.set_route("/search", make_response({"results": [], "unresponsive_engines": []}))
    assert call_tool(executor, "web", query="a") == ()
