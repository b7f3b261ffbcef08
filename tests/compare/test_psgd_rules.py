"""A PSGD that fits its factors by another of upstream's rules fails, and the report names the rule."""

import pytest
import torch

import compare


def bound(A):
    """A lower bound on the norm, from 32 probes."""
    longest = A[A.norm(dim=1).argmax()]
    V = torch.randn(32, len(A)).double()
    V = longest / A.abs().max() + (V @ longest).sign()[:, None] * V
    for _ in range(2):
        V = torch.nn.functional.normalize(V @ A, dim=1, eps=1e-300) @ A
    return V.norm(dim=1).max()


def following(rule):
    class Whitening(torch.optim.Optimizer):
        """It takes one tall matrix, with a diagonal factor q on its left and a dense one Q on its right."""

        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})
            (self.param,) = self.param_groups[0]["params"]
            rows, columns = self.param.shape
            self.q, self.Q, self.bounds = torch.ones(rows).double(), torch.eye(columns).double(), [0.0, 0.0]
            self.momentum, self.steps = 0, 0

        def preconditioned(self, X):
            return self.q[:, None] ** 2 * X @ self.Q.T @ self.Q

        def rate(self, axis, latest):
            self.bounds[axis] = max(0.9 * self.bounds[axis] + 0.1 * latest, latest)
            return 0.1 / self.bounds[axis]

        def fit(self, G):
            noise, (rows, columns), eye = torch.randn(G.shape).double(), G.shape, torch.eye(G.shape[1])
            X = G + (1e-9 + 2**-23 * G.abs()) * noise
            if rule == "EQ":
                A, B = self.q[:, None] * X @ self.Q.T, noise / self.q[:, None] @ self.Q.inverse()
                a, b = A.square().sum(1), B.square().sum(1)
                self.q = self.q * (1 - self.rate(0, (a + b).max()) * (a - b))
                self.Q = self.Q - self.rate(1, bound(A.T @ A + B.T @ B)) * (A.T @ A - B.T @ B).triu() @ self.Q
                return
            Y = self.preconditioned(X)
            a = Y.square().sum(1)
            e = self.rate(0, a.max() + columns) * (a - columns)
            E = self.rate(1, bound(Y.T @ Y) + rows) * (Y.T @ Y - rows * eye)
            if rule == "QUAD":
                Q = (eye - E / 2) @ self.Q @ (eye - E / 2)
                self.q, self.Q = self.q * (1 - e / 2) ** 2, (Q + Q.T) / 2
            elif rule == "QEQ":
                self.q, self.Q = self.q * (1 - e), self.Q @ (eye - E)
            else:  # It turns Q towards symmetry, with a probe of its own.
                self.q, Q = self.q * (1 - e), (eye - E) @ self.Q
                R = Q.T - Q + 1e-30 * (eye.roll(1, 0) - eye.roll(1, 1))
                R = R / bound(R)
                angle = min(-(R @ Q).trace() / (R @ R @ Q).trace(), 1 / 8)
                self.Q = Q + angle * R @ Q + angle**2 / 2 * R @ R @ Q

        def step(self):
            G, beta = self.param.grad.double(), min(self.steps / (self.steps + 1), 0.95)
            self.momentum, self.steps = beta * self.momentum + (1 - beta) * G, self.steps + 1
            self.fit(G)
            U = self.preconditioned(self.momentum)
            self.param.data -= self.param_groups[0]["lr"] * (U * min(1, 2 / U.square().mean().sqrt())).clamp(-10, 10)

    return Whitening


def test_the_same_code_passes_with_our_rule():
    compare.assert_matches("psgd_quad", following("QUAD"), pattern="usual-fp32")


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "not_named"), [("QEQ", "EQ"), ("EQ", "QEQ"), ("Q0.5EQ1.5", "QEP")])
def test_another_rule_fails_and_is_named(rule, not_named):
    (row,) = compare.verify("psgd_quad", following(rule), pattern="usual-fp32").failures
    assert f'dQ="{rule}"' in row.explanation and f'dQ="{not_named}"' not in row.explanation
