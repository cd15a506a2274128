"""The round protocol. It has no sockets, clock, disk or torch: events go in and actions come out.

Each module has its own chain of *commits*, one for each outer step. Unlike in Raft, a commit needs no quorum and isn't
final: any holder may propose one in its turn, and fork choice may replace it. Messages call a proposer the "closer".

One contribution, from start to end:

1. `PathWorker.step` runs the inner loop, and `PathWorker.contribute` takes the weights when `Contributor.due` says so.
2. `Sender.send` has `Anchor.pseudo_gradient` encode the change, and `Contributor.sign` sign it.
3. `Replica.submit` saves it. `Replica.poll` then performs the `Offer` that `Contributor.poll` asks for.
4. On another node, `RpcServer` gives it to `Holder.offer`, which asks for its payload and for `Validator.screen`.
5. In that holder's turn, `Proposer.next_job` asks for `States.merge`, and `Proposer.with_commit` signs the result.
6. Other holders hear of the head, `CatchUp` fetches the commit, and `States.adopt` replays it.
7. `PathWorker.apply_commits` gives the new state to `Trainer.apply`.
"""
