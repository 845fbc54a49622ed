"""Makes the files of the media demos, beside itself. Needs espeak-ng."""

import io
import json
import subprocess
from pathlib import Path

import av
from PIL import Image, ImageDraw, ImageFont

FOLDER = Path(__file__).parent
SIZE = (384, 384)
FRAME_RATE = 8
FRAMES = 24


def house() -> Image.Image:
    draw = ImageDraw.Draw(image := Image.new("RGB", SIZE, "skyblue"))
    draw.rectangle((0, 300, 384, 384), "forestgreen")
    draw.ellipse((295, 20, 365, 90), "gold")
    draw.rectangle((80, 180, 290, 320), "ivory", "black", 2)
    draw.polygon([(55, 180), (185, 75), (315, 180)], "red", "black", 2)
    draw.rectangle((165, 235, 205, 320), "saddlebrown", "black", 2)
    for left in (100, 226):
        draw.rectangle((left, 205, left + 44, 249), "lightblue", "black", 2)
        draw.line((left + 22, 205, left + 22, 249), "black", 2)
        draw.line((left, 227, left + 44, 227), "black", 2)
    return image


def stop_sign() -> Image.Image:
    draw = ImageDraw.Draw(image := Image.new("RGB", SIZE, "skyblue"))
    draw.rectangle((184, 250, 200, 384), "gray")
    draw.regular_polygon((192, 150, 130), 8, fill="red", outline="white", width=8)
    draw.text((192, 150), "STOP", "white", ImageFont.load_default(72), "mm", stroke_width=1)
    return image


def receipt() -> Image.Image:
    draw, font = ImageDraw.Draw(image := Image.new("RGB", SIZE, "white")), ImageFont.load_default(32)
    draw.text((192, 50), "Maple Bakery", "black", font, "mm", stroke_width=1)
    for index, (name, price) in enumerate([("Bread", 3.2), ("Coffee", 2.5), ("Muffin", 1.8), ("Total", 7.5)]):
        draw.text((50, 110 + 60 * index), name, "black", font)
        draw.text((334, 110 + 60 * index), f"${price:.2f}", "black", font, "ra")
    draw.line((50, 275, 334, 275), "black", 2)
    return image


def bouncing_ball(progress: float) -> Image.Image:
    draw = ImageDraw.Draw(image := Image.new("RGB", SIZE, "white"))
    draw.circle((60 + 264 * progress, 320 - 960 * progress * (1 - progress)), 50, "red")
    return image


def sliding_square(progress: float) -> Image.Image:
    draw = ImageDraw.Draw(image := Image.new("RGB", SIZE, "white"))
    draw.regular_polygon((70 + 244 * progress, 192, 75), 4, fill="blue")
    return image


def film(path: Path, frames: list[Image.Image]) -> None:
    with av.open(path, "w") as container:
        track = container.add_stream("libx264", FRAME_RATE, width=SIZE[0], height=SIZE[1])
        for frame in frames:
            container.mux(track.encode(av.VideoFrame.from_image(frame)))  # type: ignore[no-untyped-call]
        container.mux(track.encode())


def speak(path: Path, voice: str, sentence: str) -> None:
    wave = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "140", "--stdout", sentence])
    with av.open(io.BytesIO(wave), "r") as source, av.open(path, "w") as container:
        track = container.add_stream("libopus", 16_000, layout="mono", bit_rate=32_000)
        for frame in source.decode(audio=0):
            container.mux(track.encode(frame))
        container.mux(track.encode())


def write_rows(name: str, rows: list[dict[str, str]]) -> None:
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


PICTURES = {
    house: ["What is this a drawing of?", "What color is the roof?"],
    stop_sign: ["What does the sign say?", "What color is the sign?"],
    receipt: ["What is the name of the shop?", "What is the total?"],
}
CLIPS = [bouncing_ball, sliding_square]
CLIP_QUESTIONS = ["What shape is moving in this video?", "What color is the moving shape?"]
SENTENCES = {
    "weather": ("en-us", "It will be cold and windy tomorrow morning."),
    "order": ("en-us", "I would like to change the address for my order."),
    "greeting": ("de", "Guten Morgen, ich habe eine Frage."),
}


def main() -> None:
    rows = []
    for picture, questions in PICTURES.items():
        picture().save(FOLDER / (name := f"{picture.__name__}.png"), optimize=True)
        rows += [{"image": name, "question": question} for question in questions]
    write_rows("pictures", rows)

    rows = []
    for clip in CLIPS:
        film(FOLDER / (name := f"{clip.__name__}.mp4"), [clip(index / (FRAMES - 1)) for index in range(FRAMES)])
        rows += [{"video": name, "question": question} for question in CLIP_QUESTIONS]
    write_rows("clips", rows)

    rows = []
    for topic, (voice, sentence) in SENTENCES.items():
        speak(FOLDER / (name := f"{topic}.opus"), voice, sentence)
        rows.append({"audio": name, "spoken": sentence})
    write_rows("speech", rows)


if __name__ == "__main__":
    main()
