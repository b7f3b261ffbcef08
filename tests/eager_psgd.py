"""A stranger's optimizer: an opaque state, and draws from the global generator."""

from compare.ops.psgd_quad import plain as psgd_eager


class EagerPSGD(psgd_eager.EagerPSGD):
    """`fault` plants one mistake. `probes` other than 32 makes its draws impossible to match."""

    def __init__(self, *args, fault=None, **options):
        super().__init__(*args, **options)
        self.fault = fault
        if fault == "warm-up":
            self.steps_taken += 1
        if fault == "no half":
            self.param_groups[0]["lr_preconditioner"] *= 2

    def step(self, closure=None):
        if self.fault == "deaf":
            self.param_groups[0]["lr"] = self.defaults["lr"]
        super().step()
