"""A team with a custom tool and reward: a clerk looks up a price, and a cashier quotes it. Run: python helpdesk.py"""

import sys

import marl

PRICES = {"tea": 3, "cake": 4, "soup": 6, "pie": 7}


def price(item: str) -> str:
    """The price of an item on the menu."""
    return "; ".join(f"{name} costs {cost}" for name, cost in PRICES.items() if name in item.lower()) or "not sold"


def quoted(answer: str, task: marl.Task) -> float:
    """Return the reward: token F1, minus a length penalty per character."""
    return marl.f1(answer, task) - 0.002 * len(answer)


async def helpdesk(task: marl.Task, team: marl.Team) -> str:
    item = await team.agent("clerk", "Name the item that is asked about.").ask(task.question)
    price_text = await team.call("price", item=item.content)
    quote = await team.agent("cashier", "Give only the number.").ask(f"{price_text}. How much?", after=[item])
    return quote.content


if __name__ == "__main__":
    settings = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "workflow": f"{__file__}:helpdesk",
        "reward": f"{__file__}:quoted",
        "tools": {"price": f"{__file__}:price"},
        "roles": {"clerk": {"max_tokens": 8}, "cashier": {"max_tokens": 8}},
        "policies": {"clerk": {"lora": 8}, "cashier": {"lora": 8}},
        "credit": {"method": "marft"},
        "data": {"train": __file__.replace(".py", ".csv"), "holdout": 0.25},
        "train": {"steps": 15, "questions": 6, "episodes": 4, "lr": 1e-3},
    }
    print(f"Held-out reward: {marl.train(settings, *sys.argv[1:]).after['eval/reward']:.3f}")
