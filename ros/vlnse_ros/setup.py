from setuptools import setup

setup(
    name="vlnse_ros",
    version="0.1.0",
    packages=["vlnse_ros"],
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/vlnse_ros"]),
        ("share/vlnse_ros", ["package.xml"]),
        ("share/vlnse_ros/launch", ["launch/navigator.launch.xml"]),
    ],
    entry_points={"console_scripts": ["navigator = vlnse_ros.node:main"]},
)
