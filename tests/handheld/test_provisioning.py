import pytest
from cabarchive import CabArchive, CabFile

from syncd.errors import InvalidInput, NotSupported, SyncdError
from syncd.wince.setup_files import read_provisioning_file
from syncd.wince.win32 import CallFailed
from tests.support.handhelds import make_cab
from tests.support.wire import wide, words

KEY = r"HKLM\Software\Acme"
DOCUMENT = f"""<?xml version="1.0" encoding="utf-8"?>
<!-- Depot 3 -->
<wap-provisioningdoc>
  <characteristic type="Registry">
    <characteristic type="{KEY}">
      <parm name="Site" value="Köln &amp; Bonn" datatype="string"/>
      <parm name="Port" value="4" datatype="integer"/>
    </characteristic>
    <characteristic type="HKLM\\Ident"><parm-query name="Name"/></characteristic>
  </characteristic>
</wap-provisioningdoc>
"""


def cpf(document):
    archive = CabArchive()
    archive["_setup.xml"] = CabFile(document)
    return archive.save(compress=True)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "site.xml").write_text(DOCUMENT)
    return tmp_path / "site.xml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("pack", [bytes, cpf])
async def test_a_document_sets_values_and_answers_queries(direct, file, encoding, pack):
    unit, handheld = await direct()
    file.write_bytes(pack(DOCUMENT.replace("\n", "\r\n").encode(encoding)))
    assert '<parm name="Name" value="Simulated" />' in await handheld.provision(str(file))
    assert unit.registry.get(KEY, "Site") == (1, wide("Köln & Bonn"))
    assert unit.registry.get(KEY, "Port") == (4, words(4))


@pytest.mark.parametrize(
    ("declared", "saved_as", "named", "word"),
    [
        ("windows-1251", "cp1251", None, "Склад"),
        ("Shift_JIS", "cp932", None, "表示"),
        ("UTF-16", "utf-8", None, "Köln"),
        ("utf-8", "cp1251", "1251", "Склад"),
    ],
)
def test_a_declaration_names_the_encoding(file, monkeypatch, declared, saved_as, named, word):
    monkeypatch.setenv("SYNCD_ENCODING", "1250")
    file.write_bytes(DOCUMENT.replace("utf-8", declared).replace("Köln", word).encode(saved_as))
    assert word in read_provisioning_file(file, named)


@pytest.mark.parametrize("hresult", [0, 0x80042004])
async def test_a_refused_element_is_named_whatever_the_hresult(direct, file, hresult):
    unit, handheld = await direct()
    refusal = '<characteristic type="Wi-Fi"><parm-error name="Key" desc="short"/></characteristic>'
    xml = wide(f"<wap-provisioningdoc>{refusal}</wap-provisioningdoc>")
    unit.faults.reply(words(12 + len(xml), 0, hresult, len(xml)) + xml, call="ProcessConfig")
    with pytest.raises(SyncdError, match=r"refused Wi-Fi > Key \(short\)"):
        await handheld.provision(file)


@pytest.mark.parametrize("xml", [b"", wide("<wap-provisioningdoc/>")])
async def test_a_failure_that_marks_no_element_is_still_a_failure(direct, file, xml):
    unit, handheld = await direct()
    unit.faults.reply(words(12 + len(xml), 0, 0x80070005, len(xml)) + xml, call="ProcessConfig")
    with pytest.raises(CallFailed, match="access denied"):
        await handheld.provision(file)


async def test_a_handheld_without_provisioning_says_so(direct, file):
    _, handheld = await direct("legacy")
    with pytest.raises(NotSupported):
        await handheld.provision(file)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (DOCUMENT.replace("&amp;", "&").encode(), "line 6"),
        (DOCUMENT.encode("cp1252"), "line 6: not utf-8"),
        (b"<html/>", "root element is <html>"),
        (b"<wap-provisioningdoc/>", "no settings"),
        (b'<!DOCTYPE a [<!ENTITY e "x">]><a>&e;</a>', "entity"),
        (b"<a>" * 5000 + b"</a>" * 5000, "64 levels"),
        (make_cab("App", {r"\a.exe": b"MZ"}), "nothing else"),
        (cpf(DOCUMENT.encode())[:80], "damaged"),
        (cpf(b" " * 2**21), "limit of 1 MiB"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_the_cause(file, content, cause):
    file.write_bytes(content)
    with pytest.raises(InvalidInput, match=cause):
        read_provisioning_file(file)


async def test_the_command(dock, syncctl, file):
    assert "checked" in (await syncctl("provision", "-", "--dry-run", input=DOCUMENT)).err
    await dock(restricted=True)
    applied = await syncctl("provision", file, "--json")
    assert 'value="Simulated"' in applied.json()["reply"]
    assert "Suspend the handheld" in applied.err
    file.write_text(DOCUMENT.replace("Software", "Security"))
    refused = await syncctl("provision", file, check=False)
    assert refused.code == 1 and r"Registry > HKLM\Security\Acme > Site" in refused.err


async def test_rapiconfig_gets_the_same_reply(synce, dock, syncctl, file):
    await dock()
    theirs = await synce("rapiconfig", "-p", file)
    assert theirs.out.split() == (await syncctl("provision", file)).out.split() != []
