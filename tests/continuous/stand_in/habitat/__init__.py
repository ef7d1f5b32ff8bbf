"""As much of habitat-lab 0.1.7 as examples/habitat_loop.py uses, with its names and its defaults."""

from types import SimpleNamespace


class Config(SimpleNamespace):
    """As in yacs, it refuses changes while it is frozen. Unlike yacs, it also refuses unknown names."""

    frozen = True

    def __setattr__(self, name, value):
        assert not Config.frozen and hasattr(self, name), name
        super().__setattr__(name, value)

    def defrost(self):
        Config.frozen = False

    def freeze(self):
        Config.frozen = True


def get_config():
    camera = {"WIDTH": 640, "HEIGHT": 480, "HFOV": 90}
    simulator = Config(
        TYPE="Sim-v0",
        SCENE="",
        TURN_ANGLE=10,
        FORWARD_STEP_SIZE=0.25,
        AGENT_0=Config(SENSORS=["RGB_SENSOR"]),
        RGB_SENSOR=Config(**camera),
        DEPTH_SENSOR=Config(NORMALIZE_DEPTH=True, **camera),
    )
    return Config(SIMULATOR=simulator)
