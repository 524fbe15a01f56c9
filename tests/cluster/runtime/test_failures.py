"""The limit on consecutive restarts."""

from cluster.runtime.failures import RestartLimiter


def test_progress_resets_the_failure_count():
    progress = iter([0, 0, 0, 0, 0, 1, 1, 1, 1, 1])
    restart_limiter = RestartLimiter(progress.__next__)
    assert [restart_limiter.record_failure() for _ in range(9)] == [False] * 8 + [True]
