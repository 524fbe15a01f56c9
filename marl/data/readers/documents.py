"""Extraction of the title and text from HTML, PDF and plain-text documents."""

import io
import logging
import re
import warnings
from typing import Literal

from marl.errors import UserError
from marl.text.unicode import replace_surrogates

DocumentType = Literal["html", "pdf", "text"]
MAX_PDF_PAGES = 5000

_MARKDOWN_HEADING_PATTERN = re.compile(r"\s*# +(.+)")
_WHITESPACE_PATTERN = re.compile(r"\s+")
_CHARSET_PATTERN = re.compile(rb"^\xff\xfe|^\xfe\xff|<meta[^<>]*charset", re.IGNORECASE)
_HTML_BLOCK_TAGS = (
    "address article aside blockquote caption dd details dialog div dl dt fieldset figcaption figure footer form h1 h2"
    " h3 h4 h5 h6 header hr legend li main nav ol p pre section summary table tr ul"
)
_HTML_SEPARATORS = {
    **dict.fromkeys(_HTML_BLOCK_TAGS.split(), "\n\n"),
    **dict.fromkeys(("br", "button", "label", "option", "td", "th"), " "),
}
"""The text that surrounds an element's content, by tag. Other elements are inline."""


def extract_document(content: bytes, document_type: DocumentType, keep_all_html_text: bool = False) -> tuple[str, str]:
    """Return a document's title and text. Either may be empty, as for a scanned PDF.

    Without `keep_all_html_text`, a page loses its navigation, asides and comments.
    Raise UserError if the document is corrupt or encrypted.
    """
    extract_html = _extract_all_html_text if keep_all_html_text else _extract_main_html_text
    extractors = {"html": extract_html, "pdf": _extract_pdf, "text": _extract_plain_text}
    try:
        title, text = extractors[document_type](content)
    except ImportError:
        raise UserError(
            f"reading {document_type.upper()} needs marl's `web` extra: pip install 'marl-agents[web]'"
        ) from None
    # A PDF font can map a glyph to a lone surrogate.
    return " ".join(replace_surrogates(title).split()), replace_surrogates(text).strip()


def _extract_plain_text(content: bytes) -> tuple[str, str]:
    """Return the title and text. The title is a Markdown heading on the first line, if there is one."""
    text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", errors="replace").read()
    heading = _MARKDOWN_HEADING_PATTERN.match(text)
    return (heading[1], text[heading.end() :]) if heading else ("", text)


def _extract_all_html_text(content: bytes) -> tuple[str, str]:
    """Return the title and all the text of the body, with a blank line between blocks."""
    import lxml.etree

    # The parser assumes Latin-1 for a document that declares no encoding.
    encoding = None if _CHARSET_PATTERN.search(content[:1024]) else "utf-8"
    parser = lxml.etree.HTMLParser(encoding=encoding, remove_comments=True, remove_pis=True, huge_tree=True)
    tree = lxml.etree.fromstring(content, parser) if content.strip() else None
    if tree is None:
        return "", ""
    title = tree.findtext("head/title") or ""
    lxml.etree.strip_elements(tree, "title", "script", "style", "template", with_tail=False)
    pieces = []
    pre_depth = 0
    for event, element in lxml.etree.iterwalk(tree, events=("start", "end")):
        if element.tag == "pre":
            pre_depth += 1 if event == "start" else -1
        text = (element.text if event == "start" else element.tail) or ""
        pieces += [_HTML_SEPARATORS.get(element.tag, ""), text if pre_depth else _WHITESPACE_PATTERN.sub(" ", text)]
    blocks = (block.strip() for block in "".join(pieces).split("\n\n"))
    return title, "\n\n".join(filter(None, blocks))


def _extract_main_html_text(content: bytes) -> tuple[str, str]:
    warnings.filterwarnings("ignore", "SOCKS support")  # Concerns trafilatura's downloader, which is not used.
    import trafilatura

    tree = trafilatura.load_html(content)
    if tree is None:  # trafilatura rejects fragments, such as a single paragraph.
        tree = trafilatura.load_html(b"<html><body>" + content + b"</body></html>")
    if tree is None:
        return "", ""
    title = tree.findtext("head/title") or ""
    return title, trafilatura.extract(tree, include_comments=False) or trafilatura.html2txt(tree)


def _extract_pdf(content: bytes) -> tuple[str, str]:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # pypdf logs a warning for every defect that it repairs.
    try:
        reader = pypdf.PdfReader(io.BytesIO(content))
        if len(reader.pages) > MAX_PDF_PAGES:
            raise ValueError(f"more than {MAX_PDF_PAGES:,} pages")
        title = reader.metadata.title if reader.metadata else None
        return str(title or ""), "\n\n".join(page.extract_text() for page in reader.pages)
    except Exception as error:  # pypdf raises almost any exception type for a corrupt file.
        raise UserError(f"cannot read the PDF ({' '.join(str(error).split()):.120})") from None
