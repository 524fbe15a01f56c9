"""The extraction of a value and its unit, through the `math` reward."""

import asyncio

import pytest

from marl.records import Task
from marl.rewards.math_equivalence import compute_math_reward


def score_math(answer, gold):
    return asyncio.run(compute_math_reward(answer, Task("", "", (gold,))))


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        (r"We need $3 + \boxed{\phantom{0}} = 11$ or $\boxed{?}$, so $\boxed{8}$.", "8"),
        (r"I will use \boxed for the result. \boxed{17}", "17"),
        ("<think>Nine fours.</think>\n<answer> 36 </answer>", "36"),
        *[(r"\boxed{11}", gold) for gold in ("11 (shells)", "11 shells", r"11\text{ cm}^2", r"11\,\mathrm{m/s}")],
        *[(answer, "-18") for answer in ("The answer is -$18 in all", r"\boxed{-\$18}", "$-18")],
        *[(answer, "2000000") for answer in ("2 Million", "$2 MILLION", r"2\text{ million dollars}")],
        *[(answer, "5 minutes") for answer in ("5 min", "It takes 5 minutes in all.", "5", "There are 5 in all")],
        *[("5 m", "5 meters"), ("5cm", "5"), ("3 berries", "3 berry"), ("121", "121_5"), ("121_{5}", "121_5")],
        *[(r"2\pi \text{ cm}", r"2\pi"), (r"\frac{1}{2} hours", "0.5"), (r"h r^2 \pi", r"\pi r^2 h"), ("30°", "30")],
        *[(r"30^\circ", "30 degrees"), ("It is not hard: she makes 18.", "18"), (r"3 + 2\mathrm{i}", "3+2i")],
        *[(r"1 \text{ or } 2", "2, 1"), (r"50\%", "50"), ("5 m", "5"), (r"x = 5 \text{ cm}", "5"), ("0.0", "0")],
        *[(r"\text{(C)}", "C"), ("The angle is 30°.", "30"), ("30°C", "30")],
        *[("Answer: 18\nThis answer is correct.", "18"), ("Add 9 and 9.\n## Final Answer\n18", "18")],
        *[("He has 9 left.", "9 (apples)"), ("She has 5 more pens than Tom.", "5"), ("60 mph", "60 miles per hour")],
        *[("15 square feet", r"15\text{ ft}^2"), ("30°C", "30 degrees")],
    ],
)
def test_correct_answer_is_accepted(answer, gold):
    assert score_math(answer, gold) == 1


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        *[(answer, "18") for answer in ("The answer is not 18", "It isn't $18$.", "More than 18", "18 is wrong")],
        *[(answer, "18") for answer in ("The result is half of 18", "18 squared", "negative 18", r"x \neq 18")],
        *[(answer, "5 minutes") for answer in ("5 hours", "It takes 5 hours in all", r"5 \text{ h}", "5 apples")],
        *[(answer, "5 km") for answer in ("5 km/h", "5 kilometers per hour")],
        *[("5 km/h", "5 km/s"), ("5 square feet", "5 square meters"), ("It costs $5 now", "5 cents")],
        *[(r"\pi r^2 h", r"\pi r^2"), (r"\frac{1}{2} g t", r"\frac{1}{2} g"), ("2 m", "2 s"), ("3m", "3")],
        *[(r"\frac{1}{300!}", r"\frac{1}{301!}"), (r"\frac{x}{30!}", r"\frac{x}{31!}"), ("0.0000001", "0")],
        *[("121_3", "121_5"), (r"121_{\text{three}}", r"121_{\text{five}}"), ("2 thousand", "2"), ("3+2i", "3+2")],
        *[("30°", "30 radians"), ("It is 31°C", "30"), ("20°C", "20°F")],
        *[(r"15\text{ cm}^3", r"15\text{ cm}^2"), (r"The answer is not $\boxed{18}$", "18")],
    ],
)
def test_wrong_answer_is_rejected(answer, gold):
    assert score_math(answer, gold) == 0
