"""What the wire's messages mean to an ensemble. The server and `vlnse.load` both answer through this."""
