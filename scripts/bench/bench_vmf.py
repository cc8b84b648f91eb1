"""Time the vMF normaliser against SciPy's Bessel function, on a million values at d = 512."""

import numpy as np
import torch
from scipy.special import ive
from timing import compare, options, print_machine

from vmffl.devices.hardware import float64_device
from vmffl.vmf import estimate_kappa, log_normalizer, mean_resultant_length


def main() -> None:
    arguments = options(__doc__).parse_args()
    print_machine(arguments.device)
    values = 10 ** np.random.default_rng(0).uniform(0, 4, 1000 if arguments.tiny else 1_000_000)
    kappa = torch.from_numpy(values).to(float64_device(arguments.device))
    r_bar = mean_resultant_length(kappa, 512)
    scipy_time = compare({"ive": lambda: ive(255, values)}, torch.device("cpu"), rounds=3)["ive"]
    print(f"κ from 1 to 10,000, float64 on {kappa.device}. scipy.special.ive: {1000 * scipy_time:.1f} ms")
    works = {
        "log_normalizer": lambda: log_normalizer(kappa, 512),
        "mean_resultant_length": lambda: mean_resultant_length(kappa, 512),
        "estimate_kappa": lambda: estimate_kappa(r_bar, 512),
    }
    for name, time in compare(works, arguments.device).items():
        print(f"  {name}: {1000 * time:.1f} ms, {scipy_time / time:.1f} × as fast")


if __name__ == "__main__":
    main()
