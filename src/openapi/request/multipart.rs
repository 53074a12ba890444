//! Writes the framing of a `multipart/form-data` body.

use crate::config::random_token;

pub struct MultipartWriter {
    boundary: String,
    out: Vec<u8>,
}

impl MultipartWriter {
    pub fn new() -> Self {
        Self {
            boundary: random_token::<16>(""),
            out: Vec::new(),
        }
    }

    pub fn boundary(&self) -> &str {
        &self.boundary
    }

    pub fn add_part(
        &mut self,
        name: &str,
        file_name: Option<&str>,
        content_type: Option<&str>,
        bytes: &[u8],
    ) {
        self.write_delimiter();
        self.write("\r\nContent-Disposition: form-data; name=");
        self.write_quoted(name);
        if let Some(file_name) = file_name {
            self.write("; filename=");
            self.write_quoted(file_name);
        }
        self.write("\r\n");
        if let Some(content_type) = content_type {
            self.write("Content-Type: ");
            self.write(content_type);
            self.write("\r\n");
        }
        self.write("\r\n");
        self.out.extend_from_slice(bytes);
        self.write("\r\n");
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.write_delimiter();
        self.write("--\r\n");
        self.out
    }

    fn write_delimiter(&mut self) {
        self.write("--");
        self.out.extend_from_slice(self.boundary.as_bytes());
    }

    fn write_quoted(&mut self, text: &str) {
        let escaped = text
            .replace('"', "%22")
            .replace('\r', "%0D")
            .replace('\n', "%0A")
            .replace('\\', "%5C");
        self.write("\"");
        self.write(&escaped);
        self.write("\"");
    }

    fn write(&mut self, text: &str) {
        self.out.extend_from_slice(text.as_bytes());
    }
}
