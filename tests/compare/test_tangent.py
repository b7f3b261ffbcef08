import torch
from helpers import failed

import compare
import torch_impl


def test_a_tangent_of_zero_fails_and_an_error_or_a_true_one_passes():
    def in_torch(A):
        eye = torch.eye(64, device=A.device)
        return torch.linalg.solve_triangular(eye + A.transpose(1, 2), eye, upper=False).transpose(1, 2)

    kernels = (lambda A: torch.ops.kerntwin.solve_tril(A, None, A.dtype), torch_impl.solve_tril, in_torch)
    reports = [compare.verify("solve_tril", kernel, pattern="C64-B1-T64") for kernel in kernels]
    assert [failed(report, "tangent") for report in reports] == [{"inverse"}, set(), set()]
    assert all(any(row.check == "tangent" for row in report.rows) for report in reports)
