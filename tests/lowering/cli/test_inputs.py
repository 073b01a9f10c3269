"""Real inputs: files as people save them, and the preprocessing of a library's model."""

import json
import wave
from pathlib import Path

import numpy as np
import pytest
import scipy.io.wavfile
import torch
import torchvision
import transformers
from PIL import Image

from lowering import load
from lowering.cli.models import Job, Subject

MODELS = """
import torch

def linear():
    return torch.nn.Linear(4, 2)

def function():
    return lambda input: torch.nn.functional.linear(input, torch.ones(2, 4))

def grey():
    return torch.nn.Conv2d(1, 2, 3), torch.zeros(1, 1, 6, 8)

def anything():
    return lambda x: x.mean(-1)
"""
X = np.arange(8.0).reshape(2, 4)
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat sat down a dog".split()


@pytest.fixture(autouse=True)
def _models(acc):
    Path("input_models.py").write_text(MODELS)


def sample(model, *inputs, **options):
    name = model if ":" in model else f"input_models.py:{model}"
    return Subject(Job(name, inputs, **options)).sample


def only(call):
    (tensor,) = (*call[0], *call[1].values())
    return tensor


def save(name, function, *args, **kwargs):
    Path(name).parent.mkdir(exist_ok=True)
    with open(name, "wb") as stream:
        function(stream, *args, **kwargs)


def torch_save(stream, value):
    torch.save(value, stream)


@pytest.mark.parametrize(
    ("name", "function", "args", "kwargs"),
    [
        ("wide.npy", np.save, [X], {}),
        ("big.npy", np.save, [X.astype(">f4")], {}),
        ("columns.npy", np.save, [np.asfortranarray(X)], {}),
        ("LOUD.NPY", np.save, [X], {}),
        ("split=val/x[1].npy", np.save, [X], {}),
        ("a=b.npy", np.save, [X], {}),
        ("more.npz", np.savez, [], {"Input": X, "labels": np.ones(2), "names": np.array(["a"])}),
        ("other.npz", np.savez, [], {"features": X, "notes": np.array([{}], object)}),
        ("first.npz", np.savez_compressed, [X], {"labels": np.ones(2)}),
        ("tensor.pt", torch_save, [torch.tensor(X)], {}),
        ("list.PT", torch_save, [[torch.tensor(X)]], {}),
        ("dict.pth", torch_save, [{"input": torch.tensor(X), "epoch": 3}], {}),
    ],
)
def test_an_array_is_read_as_it_was_saved(name, function, args, kwargs):
    save(name, function, *args, **kwargs)
    for spec in (name, f"input={name}"):
        tensor = only(sample("linear", spec))
        assert tensor.is_contiguous()
        torch.testing.assert_close(tensor, torch.tensor(X).float())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("words.npy", lambda name: np.save(name, np.array(["a"])), "not numbers"),
        ("two.npz", lambda name: np.savez(name, a=X, b=X), "as the model does: input"),
        ("code.pt", lambda name: torch.save(torch.nn.ReLU(), name), "more than tensors"),
        ("wide.npy", lambda name: np.save(name, X), "torch.float64"),
        ("floats.tif", lambda name: Image.new("F", (2, 2), 0.5).save(name), "no known range"),
        ("lines.txt", b"a cat", "no tokenizer"),
        ("empty.txt", b"\n", "0 lines"),
        ("wide.txt", "a cat".encode("utf-16"), "save it as UTF-8"),
        ("latin.txt", "café".encode("latin-1"), "save it as UTF-8"),
        *(
            (f"damaged.{kind}", b"\x01" * 99, "cannot read")
            for kind in "npy pt safetensors png wav".split()
        ),
    ],
)
def test_a_bad_file_is_named_with_the_cause(acc, name, content, message):
    content(name) if callable(content) else Path(name).write_bytes(content)
    result = acc(f"trace input_models.py:function {name} -q")
    assert result.exit_code == 2 and name in result.stderr and message in result.stderr


def test_an_image_gets_the_models_own_preprocessing():
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8))
    picture.save("photo.PNG")
    picture.convert("RGBA").save("clear.png")
    (orientation := Image.Exif())[0x112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save("sideways.png", exif=orientation)
    plain = torchvision.transforms.functional.to_tensor(picture)[None]
    for name in ("photo.PNG", "clear.png", "sideways.png"):
        torch.testing.assert_close(only(sample("anything", name)), plain)
    assert only(sample("grey", "photo.PNG")).shape == (1, 1, 6, 8)
    wanted = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()(picture)[None]
    torch.testing.assert_close(only(sample("torchvision:squeezenet1_1", "photo.PNG")), wanted)


def test_an_image_of_16_bits_is_not_clipped():
    Path("deep.pgm").write_bytes(b"P5 2 1 65535\n\x33\x33\xcc\xcc")
    torch.testing.assert_close(
        only(sample("anything", "deep.pgm"))[0, 0, 0], torch.tensor([0.2, 0.8])
    )


@pytest.mark.parametrize("spec", ["2x3 2x3", "1 3 8", "(2,3)(4,5)", "2x3:float32:9", "", "x="])
def test_an_unclear_input_is_not_guessed_at(acc, spec):
    np.save("stray.npy", X)
    result = acc("trace input_models.py:anything -q", spec)
    assert result.exit_code == 2 and "the input '" in result.stderr


def test_sound_is_one_channel_from_minus_one_to_one():
    tone = np.sin(np.arange(800) / 9) / 2
    scipy.io.wavfile.write("float.wav", 8000, tone.astype(np.float32))
    scipy.io.wavfile.write("bytes.wav", 8000, (tone * 128 + 128).round().astype(np.uint8))
    with wave.open("stereo.wav", "wb") as stream:
        stream.setparams((2, 2, 8000, 0, "NONE", ""))
        stream.writeframes((tone.repeat(2) * 2**15).astype("<i2").tobytes())
    for name in ("float.wav", "bytes.wav", "stereo.wav"):
        wanted = torch.tensor(tone[None]).float()
        torch.testing.assert_close(only(sample("anything", name)), wanted, atol=5e-3, rtol=0)
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=16000).save_pretrained("ears")
    assert only(sample("anything", "float.wav", processor="ears")).shape == (1, 1600)


@pytest.mark.usefixtures("in_process")
def test_each_file_of_a_folder_or_a_glob_is_a_call(acc):
    for name, length in (("data/a.npy", 3), ("data/deep/b.npy", 5), ("data/.hidden.npy", 0)):
        save(name, np.save, np.random.default_rng(0).random((2, length), np.float32))
    Path("data/README.md").write_text("not an input")
    for spec, count in (("data", 2), ("data/**/b*", 1), ("x=data/*.npy", 1)):
        suite = f"[[models]]\nmodel = 'input_models.py:anything'\ninputs = '{spec}'\ncalls = 1\n"
        Path("suite.toml").write_text(f"{suite}backends = 'reference'")
        assert acc("check suite.toml -o out.json").exit_code == 0
        assert len(json.loads(Path("out.json").read_text())["results"][0]["expected"]) == count


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_a_text_model_is_built_with_what_its_tokenizer_gives(acc, has_tokenizer):
    widths = {"hidden_size": 24, "intermediate_size": 24, "vocab_size": len(WORDS)}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **widths)).eval()
    model.save_pretrained("bert")
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)})
    call = dict(tokenizer(["the cat sat down", "a dog"], padding=True, return_tensors="pt"))
    if has_tokenizer:
        tokenizer.save_pretrained("bert")
        Path("lines.txt").write_bytes("the cat sat down\r\n\r\na dog\r\n".encode("utf-8-sig"))
        torch.testing.assert_close(sample("hf:bert", "lines.txt")[1], call)
        assert sample("hf:bert", "text:a dog")[1]["input_ids"].tolist() == [[2, 9, 10, 3]]
    else:
        del call["token_type_ids"]
    built = acc("build hf:bert -d 0=batch:8 -d 1=length:64 -b reference -o bert.acc")
    assert built.exit_code == 0, built.output
    with torch.no_grad():
        torch.testing.assert_close(load("bert.acc")(**call)[0], model(**call)[0])
