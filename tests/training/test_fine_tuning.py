import torch
from helpers import records, weights


def test_fine_tuning_starts_at_the_class_means_and_says_when_it_harms(cli, trained):
    arguments = (
        "train",
        "--config",
        "finetune",
        f"init={trained}",
        "data.root=demo:train",
        "run.log_every=1",
        "optim.epochs=1",
    )
    losses = []
    for fit in "true", "false":
        result = cli(*arguments, f"optim.fit_directions={fit}", "optim.lr=3", f"output={fit}")
        losses.append(next(record["loss"] for record in records(fit) if "loss" in record))
    assert losses[0] < losses[1] / 2
    assert "training made the model worse" in result.err
    before = weights(trained.parent, "model")
    best = weights("false", "best")
    assert all(torch.equal(before[name], best[name]) for name in before if name != "trained_on")
