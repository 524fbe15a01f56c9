"""The viewer's page in a browser."""

import contextlib

import pytest

from marl import view
from tests.serve.pages.browser import XSS_PAYLOAD, assert_payload_is_escaped, expect, open_page
from tests.serve.viewer.sample_runs import ROUND_NOTE, add_step, create_run, make_episode, make_search_call, make_turn


@pytest.fixture
def run(tmp_path):
    return create_run(tmp_path / "first")


@pytest.fixture
def open_viewer(browser):
    """A function that starts a viewer of `runs`, and returns its page at the URL fragment `fragment`."""
    with contextlib.ExitStack() as stack:

        def open_viewer_page(fragment, *runs):
            viewer = stack.enter_context(view(*(run.path for run in runs), port=0))
            page = stack.enter_context(open_page(browser))
            page.goto(f"{viewer.url}#{fragment}")
            return page

        yield open_viewer_page


def test_runs_are_overlaid_and_a_chart_click_opens_its_episodes(run, open_viewer, tmp_path):
    second_run = create_run(tmp_path / "second", "seed=7")
    for step in range(1, 6):
        add_step(run, step, [make_episode(answer=f"Town {step}")], grad_norm=4.0)
        add_step(second_run, step, [make_episode()], reward=0.75)
    page = open_viewer("", run, second_run)
    reward_chart = page.locator("figure", has_text="Reward")
    entropy_chart = page.locator("figure", has_text="Entropy")
    expect(reward_chart.locator("p > span")).to_have_text(["first 0.5", "second 0.75"])
    expect(entropy_chart.locator(".plot .curve")).to_have_count(4)
    page.get_by_role("button", name="second").click()
    expect(entropy_chart.locator("p > span")).to_have_text(["system1 1", "system2 2"])
    box = reward_chart.locator(".plot").bounding_box()
    page.mouse.move(box["x"] + 10, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2 + 17, box["y"] + 50)
    page.mouse.up()
    expect(reward_chart.locator(".plot circle")).to_have_count(3)
    reward_chart.locator(".plot").click()
    expect(page.locator(".list-item")).to_have_text(["1.00Town 2"])
    page.go_back()
    page.get_by_label("Find a metric").fill("norm")
    expect(page.locator("figure h3")).to_have_text(["grad_norm"])
    page.get_by_role("button", name="second").click()
    page.keyboard.press("3")
    expect(page.locator(".differs")).to_have_text(["seed07"])


def test_chart_click_opens_the_nearest_run_without_earlier_filters(run, open_viewer, tmp_path):
    second_run = create_run(tmp_path / "second")
    for step in (1, 2, 3):
        add_step(run, step, [make_episode(answer="First")])
        add_step(second_run, step, [make_episode(answer=f"Second {step}")], reward=0.9)
    page = open_viewer("question=absent&only=failed", run, second_run)
    box = page.locator("figure", has_text="Reward").locator(".plot circle").nth(4).bounding_box()
    page.mouse.click(box["x"] + 2, box["y"] + 2)
    expect(page.locator(".list-item")).to_have_text(["1.00Second 2"])


def test_episode_link_names_its_run_and_an_unknown_run_or_split_is_reported(run, open_viewer, tmp_path):
    second_run = create_run(tmp_path / "second")
    add_step(run, 1, [make_episode(answer="First")])
    add_step(second_run, 1, [make_episode(answer="Second")])
    page = open_viewer("view=episodes", run, second_run)
    expect(page.locator(".result .reply")).to_have_text("First")
    page = open_viewer(page.url.partition("#")[2], second_run, run)
    expect(page.locator(".result .reply")).to_have_text("First")
    for fragment, message in [
        ("run=third&file=1&row=0", "no run named third"),
        ("file=1&row=0", "does not name its run"),
        ("run=first&split=evaluations/gone", "no split or evaluation named evaluations/gone"),
    ]:
        page.goto(f"{page.url.partition('#')[0]}#view=episodes&{fragment}")
        expect(page.locator("#detail")).to_contain_text(message)
        expect(page.locator(".list-item")).to_have_count(0)
    page.get_by_role("button", name="second").click()
    expect(page.locator(".result .reply")).to_have_text("Second")


def test_side_by_side_view_shows_the_selected_episode_and_back_returns_to_it_after_a_filter(run, open_viewer):
    add_step(run, 1, [make_episode(answer=f"Town {index}", reward=index / 10) for index in range(8)])
    page = open_viewer("view=episodes&group=1", run)
    page.locator(".list-item", has_text="Town 7").click()
    selected_column = page.locator(".columns > [aria-current=true]")
    expect(selected_column.locator(".result .reply")).to_have_text("Town 7")
    expect(selected_column.locator(".result")).to_be_in_viewport(ratio=0.9)
    expect(selected_column.locator(".turn .tag").first).to_have_text("advantage +0.2", use_inner_text=True)
    page.get_by_label("Maximum reward").press_sequentially("0.1")
    expect(page.locator(".list-item")).to_have_count(2)
    page.go_back()
    expect(selected_column.locator(".result .reply")).to_have_text("Town 7")
    expect(page.get_by_label("Maximum reward")).to_have_value("")


def test_episode_shows_bins_tool_calls_graph_and_advantages(run, open_viewer):
    add_step(run, 1, [make_episode(), make_episode(answer="Bonn", reward=0.0)])
    page = open_viewer("view=episodes", run)
    bins = page.locator(".event-row:has(.role)").nth(1).locator(".scroll")
    expect(bins).to_have_text(["He was born in Ulm.", "Bonn is on the Rhine."])
    expect(page.locator(".event-row").nth(1)).to_contain_text("search 1 passage Einstein birthplace")
    expect(page.locator("mark")).to_have_text(["Einstein birthplace", "Ulm"])
    expect(page.locator(".turn .tag")).to_have_text(["advantage +0.5"] * 2)
    expect(page.locator(".graph path")).to_have_count(5)
    page.locator(".graph g").last.click()
    expect(page.locator(".turn").last).to_be_focused()
    page.keyboard.press("j")
    expect(page.locator(".turn .tag")).to_have_text(["advantage −0.5"] * 2)
    page.keyboard.press("g")
    page.reload()
    expect(page.locator(".columns .result .reply")).to_have_text(["Ulm", "Bonn"])
    page.get_by_label("Maximum reward").fill("0.5")
    expect(page.locator(".list-item")).to_have_text(["0.00Bonn"])


def test_shortcuts_cross_page_boundaries_and_filters_narrow_the_list(run, open_viewer):
    add_step(run, 1, *([make_episode(f"Question {index}?", f"Town {index}")] for index in range(101)))
    add_step(run, 2, [make_episode("Lost?", "", None, error="The search is down.")])
    page = open_viewer("view=episodes&file=1&row=98", run)
    expect(page.locator("#count")).to_have_text("102 episodes")
    for key, question in [("j", "Question 99?"), ("k", "Question 98?")]:
        page.keyboard.press(key)
        expect(page.locator("#detail h2")).to_have_text(question)
        expect(page.locator(".list-item[aria-current=true]")).to_be_in_viewport()
    page.get_by_label("Outcome").select_option("failed")
    expect(page.locator("#detail .error")).to_have_text("The search is down.")
    page.keyboard.press("/")
    page.keyboard.type("jk")
    expect(page.locator("#list")).to_have_text("No episode matches.")
    expect(page.locator("#detail")).to_be_empty()


def test_round_note_shows_changes_and_nests_turns_by_attempt(run, open_viewer):
    texts = ["search born", "search born", "born in Bonn", "Ulm"]
    turns = tuple(make_turn(index, "system2", text) for index, text in enumerate(texts))
    attempt_notes = [
        {"kind": "attempt", "number": index, "turns": [index, index + 2], "answer": texts[index + 2]}
        for index in (0, 1)
    ]
    notes = (*attempt_notes, ROUND_NOTE, {"kind": "round", "winner": "pro"})
    calls = (make_search_call("born"), make_search_call("born"))
    add_step(run, 1, [make_episode(turns=turns, calls=calls, notes=notes)])
    page = open_viewer("view=episodes", run)
    expect(page.locator("del, ins")).to_have_text(["Bonn", "Ulm"])
    page.keyboard.press("e")
    expect(page.get_by_text("The record says so.")).to_be_visible()
    second_attempt = page.locator(".note .note", has_text="Attempt 2")
    expect(second_attempt.locator(".reply, .call > summary > b")).to_have_text(["search born", "search", "Ulm"])
    expect(page.locator(".note").last).to_have_text("roundwinnerpro")


def test_html_in_run_data_is_escaped(run, open_viewer):
    change = {"step": 0, "before": XSS_PAYLOAD, "after": XSS_PAYLOAD, "attempt": 0}
    note = ROUND_NOTE | {"turns": [], "changes": [change]}
    episode = make_episode(XSS_PAYLOAD, XSS_PAYLOAD, passage=XSS_PAYLOAD, notes=(note,))
    add_step(run, 1, [episode], **{XSS_PAYLOAD: 1.0})
    page = open_viewer("all_metrics=1", run)
    assert_payload_is_escaped(page, "figure:last-child h3")
    page.keyboard.press("2")
    selectors = [".list-question", ".list-item", "#detail h2", ".result", ".passage", "details.message", "ins"]
    assert_payload_is_escaped(page, *selectors)


def test_page_follows_a_live_run_across_a_rollback(run, open_viewer):
    page = open_viewer("view=episodes", run)
    page.clock.install()
    page.reload()
    expect(page.locator("#list")).to_have_text("No episode matches.")

    def wait_for_text(selector, text):
        """Advance the page's clock by one poll interval at a time, until `selector` contains `text`."""
        for _ in range(200):
            page.clock.run_for(2100)
            if text in page.locator(selector).inner_text():
                return
            page.wait_for_timeout(50)
        pytest.fail(f"{selector} did not contain {text!r} after 200 polls.")

    add_step(run, 1, [make_episode()])
    wait_for_text("#detail", "Einstein")
    page.locator(".call > summary").click()
    add_step(run, 2, [make_episode()])
    wait_for_text("#pager", "2 episodes")
    expect(page.locator(".passage")).to_be_visible()
    run.restart()
    wait_for_text("#detail", "A rollback removes")
    add_step(run, 1, [make_episode(answer="Oslo")])
    wait_for_text("#detail", "Oslo")
    expect(page.locator("#runs")).to_contain_text("running · 1/")
