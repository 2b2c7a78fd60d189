"""The preemptible jobs of the simulation: for whom they may be stopped, and at what cost."""

import trio

import actors
from actors.model.states import SUSPECT_CRASHES
from actors.store.workers import worker_of

RESERVATIONS = "SELECT job_id, victim_id, token FROM actors_preemptions"


class Preemption:
    def __init__(self, world):
        self.world, self.random = world, world.random
        self.reservations = set()
        self.heirs = {}  # By victim and token.

    def define_tasks(self, task):
        async def crunch():
            """It never fails by itself."""
            self.world.note_run(job := actors.current_job())
            await trio.sleep(2.5)
            self.world.returns[job.id, job.phase] += 1

        self.crunch = task("crunch", crunch, preemptible=True, priority=-1)
        self.urgent = task("urgent", priority=2)
        return [self.crunch, self.urgent]

    def calls(self):
        return [task.bind() for task in self.random.sample([self.crunch] * 3 + [self.urgent], 2)]

    def check(self, before, claimed):
        """The last commit has claimed these jobs, and changed the rest from `before`."""
        jobs, read = self.world.jobs, self.world.read
        reservations = set(self.world.database.connection.execute(RESERVATIONS))
        for heir_id, victim_id, token in reservations - self.reservations:
            heir, victim = before[heir_id], before[victim_id]
            outranks = heir.queue == victim.queue and read(heir_id, "rank") < read(
                victim_id, "rank"
            )
            assert victim.task == "crunch" and outranks, f"{victim} need not give way to {heir}"
            self.heirs[victim_id, token] = heir_id
        self.reservations = reservations

        for (victim_id, token), heir_id in list(self.heirs.items()):
            if jobs[victim_id].token == token:
                continue
            del self.heirs[victim_id, token]
            assert not read(victim_id, "failures"), f"being preempted cost job {victim_id} a try"
            heir = jobs.get(heir_id)
            if jobs[victim_id].state == "pending" and heir and self.lacks_only_a_slot(heir):
                rivals = [job for job in claimed if worker_of(job.token) == worker_of(token)]
                heirs = {each for each, _, _ in reservations}
                assert heirs.issuperset(x.id for x in rivals), f"{rivals} took the slot of {heir}"

    def lacks_only_a_slot(self, job):
        is_suspect = self.world.read(job.id, "crashes") >= SUSPECT_CRASHES
        return job.task == "urgent" and job.state == "pending" and not is_suspect
