"""Times training steps of three roles with one LoRA adapter each, and with one shared adapter, on the same tokens."""

from benchmarks import workloads
from benchmarks.harness import GPU, create_temporary_directory, parse_arguments, print_report, summarize_timings

ROLES = ("planner", "solver", "verifier")


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=4, first="the adapter count to time first: 1, the default, or 3")
    prompt_tokens, reply_tokens, question_count = (1000, 256, 16) if GPU else (12, 12, 4)
    rows = []
    with create_temporary_directory() as directory:
        settings = {
            "model": workloads.get_default_model(directory / "model", arguments.smoke),
            "workflow": "graph",
            "options": {"graph": {role: ROLES[:index] for index, role in enumerate(ROLES)}},
            "chat": {"plain": True},
            "data": {
                "train": workloads.write_questions(
                    directory / "q.jsonl", workloads.generate_prompts(200, prompt_tokens, prompt_tokens)
                )
            },
            "cluster": {"gpus": int(GPU)},
            # At a learning rate of 0 both runs sample the same tokens, and do all of the work.
            "train": {"questions": question_count, "episodes": 4, "lr": 0},
        }
        cases = [ROLES[:1] * 3, ROLES]
        for adapters in reversed(cases) if arguments.first == "3" else cases:
            roles = {
                role: {"policy": policy, "max_tokens": reply_tokens, "system": f"{role}: the role that speaks next."}
                for role, policy in zip(ROLES, adapters, strict=True)
            }
            overrides = {
                "roles": roles,
                "policies": {name: {"lora": 16} for name in adapters},
                "train.max_staleness": 0,
            }
            steps = workloads.run_timed_steps(settings, overrides, 1, arguments.repeats)
            totals = {name: sum(step[f"tokens/{name}"] for step in steps) for name in ("sampled", "learned")}
            totals |= {
                name: sum(step[f"time/{name}"] for step in steps) / len(steps) for name in ("wait", "sync", "learn")
            }
            rows.append(
                {"adapters": len(set(adapters))} | summarize_timings([step["seconds"] for step in steps]) | totals
            )
    rows.sort(key=lambda row: row["adapters"])
    ratio = rows[1]["seconds"] / rows[0]["seconds"]
    print_report("Seconds per step", rows, arguments.json, three_over_one=ratio, speedup=1 / ratio)


if __name__ == "__main__":
    main()
