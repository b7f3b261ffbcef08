import plain_torch
import pytest

import compare


@pytest.mark.parametrize(
    ("op", "kernel"),
    [("kda_recurrent", plain_torch.kda), ("kda_chunk", plain_torch.kda), ("moe_lora", plain_torch.moe_lora)],
)
def test_plain_torch_raises_no_false_alarm(op, kernel):
    assert set(compare.assert_matches(op, kernel).counts()) == {"pass"}
