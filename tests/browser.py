"""A real Chromium, on pages that it opens as files."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

PHONE = (390, 844)


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, page, address="", size=(1200, 900)):
        self.driver.get("about:blank")
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.driver.get(page.as_uri() + address)

    def __getitem__(self, selector):
        return self.driver.find_element("css selector", selector)

    def all(self, selector, expression="each.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map((each) => {expression})"
        return self.driver.execute_script(script, selector)

    def choose(self, control, value):
        Select(self[control]).select_by_value(value)

    def wait_for(self, selector, expression, expected):
        WebDriverWait(self, 10, 0.05).until(
            lambda _: self.all(selector, expression) == expected, str(expected)
        )

    def scroll_tables(self):
        """Scroll each to its end, check that its rows' names stay in sight, and count those that moved."""
        assert self.all("html", "each.scrollWidth <= each.clientWidth") == [True]
        moved = self.all(".wide", "(each.scrollLeft = 9999, each.scrollLeft > 0)")
        edges = "[each.closest('.wide'), each].map((part) => part.getBoundingClientRect().toJSON())"
        for frame, name in self.all(".wide tr > :first-child", edges):
            assert frame["left"] - 1 <= name["left"] and name["right"] <= PHONE[0] / 2
        is_opaque = "getComputedStyle(each).backgroundColor.startsWith('rgb(')"
        assert all(
            self.all(".wide tr > :first-child", f"{is_opaque} && each.scrollWidth <= each.clientWidth")
        )
        return sum(moved)

    def errors(self):
        return [each["message"] for each in self.driver.get_log("browser") if each["level"] == "SEVERE"]


@contextmanager
def chromium():
    program, driver_program = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver_program):
        pytest.skip("chromium and chromedriver are not both on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = ["headless", "disable-gpu", "disable-quic", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", *(["no-sandbox"] if os.geteuid() == 0 else [])]
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver_program)) as driver:
        yield Browser(driver)
