<launch>
  <arg name="site" description="The folder that vlnse site map wrote"/>
  <arg name="server" default="localhost:50051" description="The vlnse server, or several with commas between them"/>
  <arg name="model" default="" description="This building's bundle, where the server has several"/>
  <arg name="namespace" default="" description="The robot's, in a fleet. Give the one that its Nav2 has"/>
  <arg name="tf_topic" default="tf" description="In the namespace, as Nav2 has it. Give /tf if the robots share one"/>
  <arg name="mode" default="auto" description="auto, or steps to decide at each waypoint from live pictures"/>
  <arg name="camera" default="panorama" description="panorama, for a 360 camera, or forward"/>
  <arg name="camera_yaw" default="0.0" description="Radians that the picture's middle is to the left of the robot's front"/>
  <arg name="image_topic" default="camera/image_raw/compressed" description="A CompressedImage if the name ends in compressed, or else an Image"/>
  <arg name="pose_topic" default="tf" description="A PoseStamped in the map's frame, or tf to read the transform"/>
  <arg name="map_frame" default="map" description="The frame of the graph"/>
  <arg name="base_frame" default="base_link" description="The robot's frame"/>
  <arg name="min_confidence" default="auto" description="Below this at any step, it asks for a person"/>
  <arg name="false_arrivals" default="0.1" description="For auto: the share of runs that may arrive wrongly"/>
  <arg name="min_agreement" default="0.5" description="The same, for the share of members that back a decision"/>
  <arg name="max_age" default="2.0" description="Seconds after which a pose or picture is stale"/>
  <arg name="goal_tolerance" default="0.5" description="Metres from a waypoint that count as being there"/>
  <arg name="goal_timeout" default="120.0" description="Seconds for one Nav2 goal, or for each 10 m of it"/>
  <arg name="server_timeout" default="10.0" description="Seconds for one decision"/>
  <arg name="use_sim_time" default="false" description="Follow the clock of a simulator"/>

  <node pkg="vlnse_ros" exec="navigator" name="vlnse" namespace="$(var namespace)" output="screen">
    <remap from="/tf" to="$(var tf_topic)"/>
    <remap from="/tf_static" to="$(var tf_topic)_static"/>
    <!-- Without a type, a value is read as YAML, in which [::1]:50051 is a broken list. -->
    <param name="site" value="$(var site)" type="str"/>
    <param name="server" value="$(var server)" type="str"/>
    <param name="model" value="$(var model)" type="str"/>
    <param name="mode" value="$(var mode)" type="str"/>
    <param name="camera" value="$(var camera)" type="str"/>
    <param name="camera_yaw" value="$(var camera_yaw)"/>
    <param name="image_topic" value="$(var image_topic)" type="str"/>
    <param name="pose_topic" value="$(var pose_topic)" type="str"/>
    <param name="map_frame" value="$(var map_frame)" type="str"/>
    <param name="base_frame" value="$(var base_frame)" type="str"/>
    <param name="min_confidence" value="$(var min_confidence)"/>
    <param name="false_arrivals" value="$(var false_arrivals)"/>
    <param name="min_agreement" value="$(var min_agreement)"/>
    <param name="max_age" value="$(var max_age)"/>
    <param name="goal_tolerance" value="$(var goal_tolerance)"/>
    <param name="goal_timeout" value="$(var goal_timeout)"/>
    <param name="server_timeout" value="$(var server_timeout)"/>
    <param name="use_sim_time" value="$(var use_sim_time)"/>
  </node>
</launch>
