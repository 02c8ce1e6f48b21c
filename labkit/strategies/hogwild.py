"""One model in shared memory. Each worker steps it with its own gradients, and waits for nobody."""

from contextlib import nullcontext

from labkit.training.job import Job
from labkit.training.needs import Needs, one_of


@Needs(weights="shared", combines="nothing", options={"lock": one_of("none", "update", "step", None)})
def hogwild(job: Job, lock: str | None = "none", shared_optimizer: bool = False) -> None:
    model = job.shared_model(asynchronous=True)
    optimizer = job.optimizer(model.parameters(), shared=shared_optimizer)
    step_lock = job.lock if lock == "step" else nullcontext()
    update_lock = job.lock if lock == "update" else nullcontext()
    for x, y in job.batches:
        with step_lock:
            optimizer.zero_grad()  # the weights are shared, but .grad is this worker's own
            job.loss(model(x), y).backward()
            with update_lock:
                optimizer.step()
