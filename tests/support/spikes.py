"""Planting spikes in a real run."""

from pretrain.training.trainer import Trainer


def scale_losses(patch, factors):
    """Multiply the loss of each step in `factors`, and so its gradient, by that step's factor."""
    summed_losses = Trainer.summed_losses

    def scaled(trainer, micro_batch):
        factor = factors.get(trainer.step + 1, 1)
        return {term: factor * loss for term, loss in summed_losses(trainer, micro_batch).items()}

    patch.setattr(Trainer, "summed_losses", scaled)
