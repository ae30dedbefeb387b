from reviews import CAT, DOG, FREE, LEFT, RIGHT, TRUCK, build_yolo_dataset

from noisy_det import merge

WIDE = 10, 10, 50, 85
AGREED = [(TRUCK, LEFT), (DOG, RIGHT)]


def write_merge(tmp_path, output_directory, third_objects):
    inputs = [
        build_yolo_dataset(tmp_path / name, [objects, AGREED, AGREED])
        for name, objects in (("ann", AGREED), ("bob", AGREED), ("eve", third_objects))
    ]
    merge(inputs, output_directory, backbone="none")


def test_card_draws_every_answer_and_takes_one(tmp_path, output_directory, open_page):
    write_merge(tmp_path, output_directory, [(CAT, WIDE), (DOG, RIGHT)])
    page = open_page()
    page.click("#long-tail")
    assert page.locator("#reliability td:first-child").all_inner_texts() == ["ann", "bob", "eve"]
    assert page.get_outlines(".labellings .labelling rect:not(.halo)") == [LEFT, LEFT, WIDE]
    page.locator(".labellings button").last.click()
    assert page.apply_and_read()[0] == [(CAT, WIDE), (DOG, RIGHT)]


def test_card_of_added_object_shows_omissions(tmp_path, output_directory, open_page):
    write_merge(tmp_path, output_directory, [*AGREED, (CAT, FREE)])
    page = open_page()
    assert page.locator(".labellings b").all_inner_texts() == ["no box", "no box", "cat"]
    page.locator(".labellings button").last.click()
    assert page.apply_and_read()[0] == [*AGREED, (CAT, FREE)]
