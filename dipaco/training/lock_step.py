"""`train`: DiLoCo rounds of exactly `inner_steps` steps, which wait for everyone.

Each lane is loaded from its checkpoint for every round and saved after it. So an unbroken run *is* a run that was
resumed at every round, on whatever rank, and memory doesn't grow with the number of paths.
"""

from dipaco.averaging.anchor import Diverged
from dipaco.model.data_parallel import Follower, release_followers
from dipaco.training.rounds import Lane, Rounds, SignedContribution
from dipaco.training.trainer import Trainer


class LockStep(Rounds):
    checkpoints = False
    _worker: Trainer | Follower | None = None
    _blocks: frozenset[range] = frozenset()  # of ranks, which train a lane together

    def _set_up(self) -> None:
        if (blocks := frozenset(self._placement.ranks_of.values())) != self._blocks:  # as a split has added lanes
            self._blocks, self._worker = blocks, None
            groups = [self._world.dp_group(ranks) for ranks in self._placement.ranks_of.values()]
            dp_group = self._dp_group = next(filter(None, groups), None)
            if dp_group and dp_group.comm.rank:
                self._worker = Follower(dp_group, self._device)
            else:
                self._worker = Trainer(self._folder, self._device, dp_group=dp_group)
        if isinstance(self._worker, Trainer):
            self._worker.follow(self._folder)

    def _train_round(self, lanes: list[Lane]) -> list[SignedContribution]:
        assert self._worker
        if isinstance(self._worker, Follower):
            self._worker.run()
            return self._all_gather([])
        ours = self._placement.lanes_on(self._world.rank, lanes)
        offers = [offer for lane in ours for offer in self._offers_of(lane, self._worker)]
        if self._dp_group:
            release_followers(self._dp_group)
        return self._all_gather(offers)

    def _offers_of(self, lane: Lane, trainer: Trainer) -> list[SignedContribution]:
        """Return the lane's saved contributions that aren't merged yet, or else train a round and sign its work."""
        file = self._folder.private / f"trainer-{lane.number}.safetensors"
        if outstanding := self._outstanding(trainer.restore(file)):
            return outstanding
        trainer.enter(lane.path, self._batches_of(lane), list(map(self._weights_of, lane.modules)))
        try:
            for tokens in self._steps_of(lane):
                self._count_batch()
                trainer.step(tokens)
            first = trainer.encode(trainer.take_unsent(0, self._held_out_due(lane)))
            trainer.count_as_sent(0)
            works = [first, *map(trainer.pseudo_gradient, range(1, len(lane.modules)))]
        except Diverged:
            raise self._divergence(lane.modules[0]) from None
        offers = [self._sign(lane, module, work) for module, work in zip(lane.modules, works, strict=True)]
        trainer.save(file, [each.text for each in offers])
        return offers
