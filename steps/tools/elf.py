"""Reads a linked firmware image: its symbols, and its flash contents as raw bytes or Intel HEX."""

import io

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

HEX_RECORD_BYTES = 32
DATA_RECORD, END_OF_FILE_RECORD, EXTENDED_ADDRESS_RECORD = 0, 1, 4


class ElfImage:
    """An ELF executable whose loadable segments all lie in one flash memory."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        elf = ELFFile(io.BytesIO(content))
        table = elf.get_section_by_name(".symtab")
        assert isinstance(table, SymbolTableSection)
        # On Arm, bit 0 of a function's address only marks it as Thumb code.
        self.symbols: dict[str, int] = {symbol.name: symbol["st_value"] & ~1 for symbol in table.iter_symbols()}
        segments = [segment for segment in elf.iter_segments("PT_LOAD") if segment["p_filesz"]]
        self.flash_origin: int = segments[0]["p_paddr"]
        self.flash = b""
        for segment in segments:
            self.flash = self.flash.ljust(segment["p_paddr"] - self.flash_origin, b"\0") + segment.data()


def encode_intel_hex(content: bytes, origin: int) -> bytes:
    """Return an Intel HEX file that loads ``content`` at the address ``origin``."""
    records, address, end = [], origin, origin + len(content)
    while address < end:
        if address == origin or address % 0x10000 == 0:
            records.append(_format_hex_record(EXTENDED_ADDRESS_RECORD, 0, (address >> 16).to_bytes(2)))
        record_end = min(address - address % HEX_RECORD_BYTES + HEX_RECORD_BYTES, end)
        records.append(
            _format_hex_record(DATA_RECORD, address & 0xFFFF, content[address - origin : record_end - origin])
        )
        address = record_end
    return "".join([*records, _format_hex_record(END_OF_FILE_RECORD, 0, b"")]).encode()


def _format_hex_record(record_type: int, address: int, payload: bytes) -> str:
    body = bytes([len(payload), *address.to_bytes(2), record_type]) + payload
    return f":{body.hex()}{-sum(body) % 256:02x}\n".upper()
