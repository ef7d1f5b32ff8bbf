<?xml version="1.0"?>
<package format="3">
  <name>nav2_msgs</name>
  <version>0.0.0</version>
  <description>A stand-in for Nav2's NavigateToPose action, for tests.</description>
  <maintainer email="maintainers@example.invalid">vlnse maintainers</maintainer>
  <license>Unspecified</license>
  <member_of_group>rosidl_interface_packages</member_of_group>
  <export><build_type>ament_cmake</build_type></export>
</package>
