"""The engine: episode state, the action space and the vote. It knows no architecture and no file."""
