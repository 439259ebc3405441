"""Take the walkthrough's page along its main path in Firefox. The tests use Chromium.

python benchmarks/firefox.py [--pictures FOLDER]

It needs `pip install selenium`, and Firefox and geckodriver on PATH.
"""

import argparse
import re
import shutil
import tempfile
from pathlib import Path

from selenium.webdriver import ActionChains, Firefox, FirefoxOptions, FirefoxService, Keys
from selenium.webdriver.support.wait import WebDriverWait

from glassformer import explain

SCORES = "decoder.blocks.1.cross.core.scores"
TOUR = """
const faults = [];
let last;
const key = (type) => document.body.dispatchEvent(
  new KeyboardEvent(type, { key: "ArrowRight", repeat: true, bubbles: true }));
document.querySelector("nav button").click();
for (; ; key("keydown")) {
  const overflows = document.documentElement.scrollWidth > innerWidth;
  if (overflows || /undefined|NaN/.test(document.body.innerText)) faults.push(document.title);
  if (document.getElementById("next").disabled) break;
  const place = document.querySelector(".progress").textContent;
  if (place === last) return [`stuck at ${place}`];
  last = place;
}
key("keyup");
return faults;
"""


def find(selector):
    return browser.find_element("css selector", selector)


def address():
    return browser.current_url.partition("#")[2]


def press(*keys):
    ActionChains(browser).send_keys(*keys).perform()


def expect(what, found, wanted):
    if found != wanted:
        raise SystemExit(f"{what}: found {found!r}, and not {wanted!r}")
    print(f"ok  {what}")


def choose_a_cell():
    find("#view-forward").click()
    ActionChains(browser).click(find(".node[aria-label=Cross-attention] rect")).perform()
    press("]", *[Keys.RIGHT] * 6)
    find("#head-3").click()
    press(Keys.TAB, Keys.TAB, Keys.UP, Keys.UP, Keys.END, Keys.ENTER)
    expect("clicks and keys choose a cell", address(), f"{SCORES}?head=3&cell=1,4")
    answer = float(find(".answer strong").text.replace("−", "-"))
    expect("its working gives the model's score", answer, float(f"{trace[SCORES][0, 3, 1, 4]:.4g}"))


def save_reload_and_go_back(downloads):
    find("figure:has(.answer) .save").click()
    [picture] = WebDriverWait(browser, 30).until(
        lambda _: [path for path in downloads.glob("*.png") if path.stat().st_size]
    )
    expect("the working is saved", picture.read_bytes()[:4], b"\x89PNG")
    find("#language-zh").click()
    seen, link = find("#view").text, address()
    browser.refresh()
    expect("a reload shows the same view", find("#view").text, seen)
    find("#view-attention_view").click()
    browser.back()
    expect("Back returns", address(), link)


def drag_the_slider():
    slider, (stop, n_stops) = find("#slider"), progress()
    width = slider.size["width"]
    drag = ActionChains(browser).move_to_element_with_offset(
        slider, width * (stop / n_stops - 0.5), 0
    )
    drag.click_and_hold().move_by_offset(-width / 8, 0).move_by_offset(-width / 8, 0)
    drag.release().perform()
    expect("a drag outlasts each drawing", round(8 * (stop - progress()[0]) / n_stops), 2)
    browser.back()
    expect("and is one step of the history", progress()[0], stop)


def progress():
    return [int(number) for number in re.findall(r"\d+", find(".progress").text)]


def draw_everything(pictures):
    for width in (1280, 500):  # Firefox has no narrower window
        browser.set_window_size(width, 900)
        expect(f"every stop draws at {width} px", browser.execute_script(TOUR), [])
        for place in (SCORES, "attention_view", "probabilities") if pictures else ():
            browser.execute_script("location.hash = arguments[0]", place)
            browser.save_screenshot(pictures / f"{place}-{width}.png")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pictures", type=Path, help="a folder for screenshots")
pictures, trace = parser.parse_args().pictures, explain()
with tempfile.TemporaryDirectory() as name:
    path, options = Path(name, "page.html"), FirefoxOptions()
    path.write_text(trace.html(), encoding="utf-8")
    options.binary_location = shutil.which("firefox-esr") or shutil.which("firefox")
    options.add_argument("-headless")
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", name)
    options.set_preference("browser.download.alwaysOpenPanel", False)
    with Firefox(options, FirefoxService(shutil.which("geckodriver"))) as browser:
        print("Firefox", browser.capabilities["browserVersion"])
        browser.set_window_size(1280, 900)
        browser.set_script_timeout(300)
        browser.get(path.as_uri())
        choose_a_cell()
        save_reload_and_go_back(path.parent)
        drag_the_slider()
        draw_everything(pictures)
