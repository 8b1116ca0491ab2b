"""What survives sends that overlap or repeat, judged by what the model is shown afterwards."""

import uuid
from typing import NamedTuple

from benchmarks.peers.contenders import Installed
from benchmarks.rig.services import Services

AT_ONCE = 8
MODEL_SECONDS = 0.3


class Stress(NamedTuple):
    acknowledged: int
    kept: int
    copies: int


def measure_stress(services: Services, installed: Installed) -> Stress:
    with installed.start(services.direct) as function:

        def remembered(session: str) -> list[str]:
            function.request(installed.event(session))
            return services.model.latest.texts

        session, texts = installed.seed(1), [f"Message {number}." for number in range(AT_ONCE)]
        pairs = [(installed.event(str(uuid.uuid4())), installed.event(session, t)) for t in texts]
        services.model.delay = MODEL_SECONDS
        acknowledged = sum(function.call("race", pairs))
        services.model.delay = 0
        kept = len(set(texts).intersection(remembered(session)))

        session = installed.seed(1)
        for _ in range(2):
            function.request(installed.event(session, "Book the flight.", key="request-1"))
        return Stress(acknowledged, kept, remembered(session).count("Book the flight."))
