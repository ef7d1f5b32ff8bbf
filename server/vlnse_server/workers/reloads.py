"""Keeps the same bundles behind the port: the workers all switch to new ones, or none does.

Like a server that restarts, a replacement loads whatever the bundle's path leads to. If the rest serve
another bundle, it does not listen until they have reloaded too, or have been told to leave.
"""

from vlnse_server.workers.process import Worker


class Reloads:
    def __init__(self) -> None:
        self.is_wanted = False
        self._voters: list[Worker] = []  # while a reload is under way

    def may_listen(self, worker: Worker, workers: list[Worker]) -> bool:
        return not (self._voters or worker.is_leaving) and {worker.bundle} == _bundles(workers)

    def advance(self, workers: list[Worker]) -> None:
        staying = [each for each in workers if each.bundle and not each.is_leaving]
        self._voters = [each for each in self._voters if each in staying]
        if self._voters:
            if all(each.vote for each in self._voters):
                self._settle(staying)
        elif self.is_wanted or len(_bundles(workers)) > 1:
            self._voters = [each for each in staying if each.has_port]
            self.is_wanted &= not self._voters
            for each in self._voters:
                each.vote = None
                each.tell("reload")
            if staying and not self._voters:
                _dismiss_all_but(staying[-1].bundle, staying)

    def _settle(self, staying: list[Worker]) -> None:
        voters, self._voters = self._voters, []
        votes = [each.vote for each in voters if each.vote]
        found, servable = votes[0]
        is_agreed = all(each[1] == servable for each in votes)
        for each in voters:
            each.tell("switch" if is_agreed else "keep")
            each.bundle = servable if is_agreed else each.bundle
        # Where a replacement has loaded what the others had no room for, fresh workers will load it too.
        _dismiss_all_but(found if found in _bundles(staying) else voters[0].bundle, staying)


def _bundles(workers: list[Worker]) -> set[str]:
    return {each.bundle for each in workers if each.bundle and not each.is_leaving}


def _dismiss_all_but(bundle: str | None, workers: list[Worker]) -> None:
    for each in workers:
        if each.bundle != bundle:
            each.is_leaving, each.error = True, f"It had bundle {each.bundle}, and the server has {bundle}."
            if each.has_port:
                each.tell("drain")
            else:
                each.process.kill()
