"""Certificates and keys are refused at the start exactly if gRPC could not use them."""

import contextlib
import os
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from psgpu import Client, InputError, serve
from psgpu.client.credentials import Credentials
from psgpu.config.server_options import ServerConfig
from psgpu.rpc.access import read_tls_files
from psgpu.server.port.gate import Gate
from tests.running import program

CURVE = "ec -pkeyopt ec_paramgen_curve:"
KEY_TYPES = {
    "RSA": "rsa:2048",
    "RSA-PSS": "rsa-pss",
    "Ed25519": "ed25519",
    "Ed448": "ed448",
    "EC with explicit parameters": f"{CURVE}P-256 -pkeyopt ec_param_enc:explicit",
    "brainpoolP256r1": f"{CURVE}brainpoolP256r1",
} | {name: CURVE + name for name in ("P-224", "P-256", "P-384", "P-521", "secp256k1")}
SUBJECT = "-addext subjectAltName=IP:127.0.0.1 -subj /CN="


def openssl(directory, words):
    subprocess.run([program("openssl"), *words.split()], cwd=directory, check=True, capture_output=True)


def make(directory, name, key_type="P-256", signer=None):
    """Return the paths of a new certificate and of its key."""
    signing = f"-CA {signer}.pem -CAkey {signer}.key" if signer else ""
    files = f"-keyout {name}.key -out {name}.pem"
    openssl(directory, f"req -x509 -newkey {KEY_TYPES[key_type]} -nodes {signing} {files} {SUBJECT}{name}")
    return directory / f"{name}.pem", directory / f"{name}.key"


def make_dated(directory, name, first_year, last_year):
    make(directory, name)
    (directory / "index").write_text("")
    (directory / "config").write_text("[own]\ndatabase=index\nserial=serial\npolicy=any\n[any]\nCN=optional\n")
    openssl(directory, f"req -new -key {name}.key -out request -subj /CN={name}")
    dates = f"-startdate {first_year}0102030405Z -enddate {last_year}0102030405Z"
    authority = "-config config -name own -md sha256 -outdir . -rand_serial -batch -selfsign"
    openssl(directory, f"ca {authority} -keyfile {name}.key -in request -out {name}.pem {dates}")
    return directory / f"{name}.pem", directory / f"{name}.key"


def grpc_connects(server, client):
    """Each side is the authority that the other trusts, its certificate and its key."""
    server_ca, server_cert, server_key = (path.read_bytes() for path in server)
    client_ca, client_cert, client_key = (path.read_bytes() for path in client)
    listener = grpc.server(ThreadPoolExecutor(1))
    try:
        tls = grpc.ssl_server_credentials([(server_key, server_cert)], client_ca, require_client_auth=True)
        port = listener.add_secure_port("127.0.0.1:0", tls)
    except RuntimeError:
        return False
    listener.start()
    tls = grpc.ssl_channel_credentials(server_ca, client_key, client_cert)
    with grpc.secure_channel(f"127.0.0.1:{port}", tls, [("grpc.enable_http_proxy", 0)]) as channel:
        status = channel.unary_unary("/no/method").future(b"", timeout=60).code()
    listener.stop(0).wait()
    return status == grpc.StatusCode.UNIMPLEMENTED


def is_accepted(key_type, ca=None, cert=None, key=None):
    try:
        read_tls_files(ca=ca, cert=cert, key=key)
    except InputError as error:
        assert str(error).startswith(f"{ca or cert}: its key type is {key_type}, which gRPC cannot use")
        return False
    return True


@pytest.mark.parametrize("key_type", KEY_TYPES)
def test_a_key_type_is_accepted_where_a_handshake_succeeds(tmp_path, key_type):
    plain_cert, plain_key = make(tmp_path, "plain")
    plain = (plain_cert, plain_cert, plain_key)
    cert, key = make(tmp_path, "tried", key_type)
    for side in ((cert, cert, key), (cert, *make(tmp_path, "signed", signer="tried"))):
        accepted = is_accepted(key_type, ca=side[0]) and is_accepted(key_type, cert=side[1], key=side[2])
        assert grpc_connects(server=side, client=plain) == accepted
        assert grpc_connects(server=plain, client=side) == accepted


def assert_both_ends_refuse(cert, key, message):
    with pytest.raises(InputError, match=message):
        Gate(ServerConfig(tls_cert=cert, tls_key=key), token=None, private=False)
    with pytest.raises(InputError, match=message):
        Client(f"unix:{cert.parent}/nobody", tls_cert=cert, tls_key=key, timeout=0.1)


def test_a_key_that_does_not_fit_is_named_with_the_reason(tmp_path):
    cert, _ = make(tmp_path, "own")
    assert_both_ends_refuse(*make(tmp_path, "ed", "Ed25519"), "ed.pem: its key type is Ed25519")
    assert_both_ends_refuse(
        cert, make(tmp_path, "other")[1], "other.key: .* P-256 key: the key is another certificate's"
    )
    assert_both_ends_refuse(cert, tmp_path / "ed.key", "ed.key: .* P-256 key: the key is of another type")
    assert_both_ends_refuse(cert, cert, "own.pem: .*one of them cannot be read")
    for form in ("pkey -aes128 -passout pass:secret", "ec -aes128 -passout pass:secret", "pkcs8 -topk8 -passout pass:"):
        openssl(tmp_path, f"{form} -in own.key -out locked.key")
        assert_both_ends_refuse(cert, tmp_path / "locked.key", "locked.key: the key is encrypted")


def test_a_certificate_that_is_cut_anywhere_is_refused(tmp_path):
    cert, key = make(tmp_path, "own")
    first, *body, last = cert.read_text().splitlines()
    text = "".join(body)
    for length in range(0, len(text) - 4, 7):
        cert.write_text(f"{first}\n{text[:length]}\n{last}\n")
        for files in ({"ca": cert, "cert": None, "key": None}, {"ca": None, "cert": cert, "key": key}):
            with pytest.raises(InputError, match="own.pem.*: not a PEM certificate"):
                read_tls_files(**files)


def test_dates_count_and_one_valid_authority_of_a_bundle_is_enough(tmp_path):
    expired, key = make_dated(tmp_path, "expired", 1999, 2001)
    assert_both_ends_refuse(expired, key, "expired.pem: the P-256 certificate expired on 2001-01-02 03:04:05 UTC")
    assert_both_ends_refuse(*make_dated(tmp_path, "early", 2100, 2101), "early.pem: .* not valid before 2100-01-02")
    with pytest.raises(InputError, match="expired.pem: .* expired on"):
        read_tls_files(ca=expired, cert=None, key=None)
    valid, _ = make_dated(tmp_path, "valid", 2001, 9999)
    (tmp_path / "bundle").write_text(expired.read_text() + valid.read_text())
    read_tls_files(ca=tmp_path / "bundle", cert=None, key=None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_windows_has_saved_give_a_handshake(fleet_desc, tmp_path, encoding):
    cert, key = make(tmp_path, "own")
    for path in (cert, key):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    tls = {"tls_cert": cert, "tls_key": key}
    with (
        serve(fleet_desc, listen="127.0.0.1:0", tls_client_ca=cert, **tls) as address,
        Client(address, tls_ca=cert, **tls) as client,
    ):
        assert client.pull([1]).shape == (1, client.width())


def test_files_may_come_through_pipes(tmp_path):
    cert, key = make(tmp_path, "own")
    paths = {"ca": cert, "cert": cert, "key": key}
    with contextlib.ExitStack() as stack:
        pipes = {}
        for name, path in paths.items():
            reading_end, writing_end = os.pipe()
            stack.callback(os.close, reading_end)
            os.write(writing_end, path.read_bytes())
            os.close(writing_end)
            pipes[name] = f"/dev/fd/{reading_end}"
        assert read_tls_files(**pipes) == (cert.read_bytes(), cert.read_bytes(), key.read_bytes())


def test_credentials_read_their_files_once_and_pickle_without_them(tmp_path):
    cert, key = make(tmp_path, "own")
    credentials = Credentials(token="t", tls_ca=cert, tls_cert=cert, tls_key=key)
    credentials.channel(f"unix:{tmp_path}/nobody", []).close()
    key.unlink()
    credentials.channel(f"unix:{tmp_path}/nobody", []).close()
    assert b"PRIVATE KEY" not in pickle.dumps(credentials)
    assert pickle.loads(pickle.dumps(credentials)) == credentials
