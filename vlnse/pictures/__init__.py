"""From pictures to view features. `vlnse features` and the server share every step but the runtime."""
