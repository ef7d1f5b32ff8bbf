<?xml version="1.0"?>
<package format="3">
  <name>vlnse_ros</name>
  <version>0.1.0</version>
  <description>Follows instructions with a vlnse server and Nav2. It needs the vlnse-client package from pip.</description>
  <maintainer email="maintainers@example.invalid">vlnse maintainers</maintainer>
  <license>Unspecified</license>
  <exec_depend>action_msgs</exec_depend>
  <exec_depend>geometry_msgs</exec_depend>
  <exec_depend>launch_ros</exec_depend>
  <exec_depend>launch_xml</exec_depend>
  <exec_depend>nav2_msgs</exec_depend>
  <exec_depend>rcl_interfaces</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>
  <exec_depend>std_srvs</exec_depend>
  <exec_depend>tf2_ros_py</exec_depend>
  <exec_depend>visualization_msgs</exec_depend>
  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
