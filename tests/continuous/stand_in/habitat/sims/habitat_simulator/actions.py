class HabitatSimActions:
    STOP, MOVE_FORWARD, TURN_LEFT, TURN_RIGHT = range(4)
