import pytest
import torch

from compare import check_shards
from compare.ops.moe_lora import MoeInputs
from torch_impl import shard_moe_lora


@pytest.fixture
def full(draw):
    return MoeInputs(T=1, E=28, H=8, I=16, k=1, r=2)(draw(torch.bfloat16))


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_our_shards_are_the_right_slices(full, ranks):
    full["up_proj"][0, 0, 0] = torch.nan
    report = check_shards(full, shard_moe_lora, ranks)
    assert (report.ok, len(report.rows)) == (True, 9 * ranks)


def test_a_wrong_offset_is_named_with_its_tensor_rank_and_experts(full):
    shards = [
        {name: x.clone() for name, x in shard_moe_lora(full, rank, 2).items() if name != "lora_alpha"}
        for rank in (0, 1)
    ]
    shards[1]["down_lora_a"][17:25] = full["down_lora_a"][17:25, :, 4:12]
    (row,) = check_shards(full, shards).failures
    assert (row.tensor, row.case, row.groups) == ("down_lora_a", "rank 1 of 2", {"expert": list(range(17, 25))})
    assert "rank 1, experts 17-24: first differs at [17, 0, 0]" in row.reason
    assert "slice of I from offset 4, expected offset 8" in row.reason


def test_a_strided_shard_cut_as_if_it_were_contiguous(full):
    def shard(tensors, rank, ranks):
        block = tensors["down_proj"].flatten(1).chunk(ranks, 1)[rank].reshape(28, 8, -1)
        return shard_moe_lora(tensors, rank, ranks) | {"down_proj": block}

    assert [row.tensor for row in check_shards(full, shard, 2).failures] == ["down_proj"] * 2


def test_one_bit_a_missing_tensor_and_a_wrong_shape(full):
    full["gate_lora_a"][3, 1, 2] = 0.0
    shard = {name: x for name, x in full.items() if name != "up_proj"} | {"down_proj": full["down_proj"].mT}
    shard["gate_lora_a"] = full["gate_lora_a"].clone()
    shard["gate_lora_a"][3, 1, 2] = -0.0
    reasons = {row.tensor: row.reason for row in check_shards(full, [shard]).failures}
    assert reasons == {
        "up_proj": "expected a tensor, got nothing",
        "down_proj": "expected torch.bfloat16 [28, 8, 16], got torch.bfloat16 [28, 16, 8]",
        "gate_lora_a": "rank 0, expert 3: first differs at [3, 1, 2] of the shard, offset 10 in expert 3",
    }


def test_a_function_that_raises_or_writes_to_its_input_fails(full):
    def writing(tensors, rank, ranks):
        tensors["up_proj"].mul_(2)
        return shard_moe_lora(tensors, rank, ranks)

    assert [row.tensor for row in check_shards(full, writing, 1).failures] == ["up_proj"]
    assert "ZeroDivisionError" in check_shards(full, lambda *args: 1 / 0, 1).failures[0].reason


def test_a_size_that_does_not_divide_is_a_clear_error(full):
    with pytest.raises(ValueError, match="divisor of the intermediate size I=16, got 3"):
        check_shards(full, shard_moe_lora, 3)
