"""The lengths for which layers are compiled."""

from learners.model.padded_lengths import COMPILATION_FLOPS, PaddedLengthSelector, compute_padded_length


def test_packs_of_any_length_are_padded_to_few_shapes():
    padded_lengths = {length: compute_padded_length(length, 2048) for length in range(1, 1 << 16, 37)}
    assert len(set(padded_lengths.values())) == 24
    assert all(0 <= padded - length < max(512, length / 4) for length, padded in padded_lengths.items())


def test_a_padded_length_is_a_multiple_of_the_tile_size_and_the_rank_count():
    assert {compute_padded_length(length, 2048, 7) % (7 * 128) for length in range(1, 1 << 16, 37)} == {0}


def test_a_shorter_length_is_used_once_the_extra_padding_has_cost_as_much_as_its_compilation():
    selector = PaddedLengthSelector(2048, 1, flops_per_token=COMPILATION_FLOPS / 2500)
    assert [selector.select_length(1000) for _ in range(4)] == [2048, 2048, 1024, 1024]
    assert [selector.select_length(count) for count in (10, 2048, 3000, 2500)] == [1024, 2048, 3072, 3072]
