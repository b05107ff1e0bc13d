"""What is predicted, and how predictions are scored. No torch.

A task turns a network's `outputs` into `predictions` by its link, and those into `decisions` that can be compared with
the `targets`. In classification these four are logits, probabilities, the likeliest class and the true class.
"""

from menndl.task.classification import Classification

Task = Classification
