"""The ROS 2 side of `vlnse_client.robot`."""
