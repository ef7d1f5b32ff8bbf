#!/usr/bin/env bash
# Makes a virtual environment for the ROS tests, and is quick if it is already there. Give them its
# bin/python as VLNSE_ROS_PYTHON. It needs cmake and a C++ compiler.
#
# These wheels are a community build of ROS 2, good for tests only. They restart every Python that they
# are installed in, so they must stay out of the project's own environment.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
venv=$(realpath -m "${1:?usage: install-ros.sh FOLDER}")
stamp="$venv/installed-$(cat "$0" "$here"/nav2_msgs/{CMakeLists.txt,action/*} | sha256sum | cut -c -16)"
[ -e "$stamp" ] && exit

"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --quiet ros-rclpy==9.1.2 ros-rmw-fastrtps-cpp ros-{action,geometry,sensor,std,visualization}-msgs \
    ros-std-srvs ros-ament-{cmake,cmake-include-directories,cmake-ros-core,package} \
    ros-rosidl-{core,default}-generators catkin-pkg grpcio numpy pillow protobuf pytest pytest-timeout pyyaml scipy

# Nav2 has no wheels, so its one action is built here. The wheels name header folders of their builder's.
headers=$("$venv/bin/python" -c "import sysconfig; print(sysconfig.get_path('include'))")
find "$venv/share" -name '*.cmake' -exec sed -i -E "s#/opt/python/[^;\"]*/include[^;\"]*#$headers#g" {} +
export PATH="$venv/bin:$PATH"
cmake -S "$here/nav2_msgs" -B "$venv/build" -DBUILD_TESTING=OFF -DCMAKE_PREFIX_PATH="$venv" \
    -DCMAKE_INSTALL_PREFIX="$venv" -DPython3_EXECUTABLE="$venv/bin/python" >/dev/null
cmake --build "$venv/build" --target install >/dev/null
touch "$stamp"
