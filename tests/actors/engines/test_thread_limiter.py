"""The thread count of a CPU engine's forward passes."""

from types import SimpleNamespace

from actors.engines.hf import thread_limiter


def test_small_passes_use_half_the_threads_only_while_other_processes_use_the_cores(monkeypatch):
    machine = SimpleNamespace(seconds=0, other_cpu_seconds=0, thread_count=4)
    monkeypatch.setattr(thread_limiter, "time", SimpleNamespace(monotonic=lambda: machine.seconds))
    monkeypatch.setattr(thread_limiter, "_read_other_cpu_seconds", lambda: machine.other_cpu_seconds)
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    monkeypatch.setattr("torch.get_num_threads", lambda: machine.thread_count)
    monkeypatch.setattr("torch.set_num_threads", lambda count: setattr(machine, "thread_count", count))
    limiter = thread_limiter.ThreadLimiter()
    for busy_core_count, token_count, expected_thread_count in [(0.5, 8, 4), (2, 8, 2), (2, 1000, 4), (0, 8, 4)]:
        machine.seconds += 1
        machine.other_cpu_seconds += busy_core_count
        limiter.set_thread_count(token_count)
        assert machine.thread_count == expected_thread_count
