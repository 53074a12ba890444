//! As much of a browser as the pages without scripts need: cookies, redirects and forms.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use url::Url;

use super::plain_client;

pub struct Browser {
    client: reqwest::Client,
    /// It follows redirects only to these, and within an origin.
    origins: Vec<String>,
    cookies: Mutex<BTreeMap<String, String>>,
}

#[derive(Debug)]
pub struct Page {
    pub status: u16,
    /// After a redirect that was not followed, this is its target.
    pub url: Url,
    pub text: String,
}

impl Page {
    pub fn parameters(&self) -> HashMap<String, String> {
        self.url.query_pairs().into_owned().collect()
    }

    #[track_caller]
    pub fn assert_shows(&self, status: u16, text: &str) {
        assert!(
            self.status == status && self.text.contains(text),
            "{} at {}: {}",
            self.status,
            self.url,
            self.text
        );
    }

    fn form_token(&self) -> Option<&str> {
        let (_, rest) = self.text.split_once(r#"name="form_token" value=""#)?;
        rest.split('"').next()
    }
}

pub fn encode_form(fields: &[(&str, &str)]) -> String {
    let mut form = url::form_urlencoded::Serializer::new(String::new());
    form.extend_pairs(fields).finish()
}

fn client() -> reqwest::Client {
    let builder = plain_client().redirect(reqwest::redirect::Policy::none());
    builder.build().unwrap()
}

impl Browser {
    pub fn new(origins: &[&str]) -> Self {
        Self {
            client: client(),
            origins: origins.iter().map(|origin| (*origin).to_owned()).collect(),
            cookies: Mutex::default(),
        }
    }

    /// A request for [`Browser::send`].
    pub fn request(method: &str, url: &str) -> reqwest::RequestBuilder {
        client().request(method.parse().unwrap(), url)
    }

    pub async fn open(&self, url: &str) -> Page {
        self.send(self.client.get(url)).await
    }

    /// Sends the page's form, with its hidden token.
    pub async fn submit(&self, page: &Page, fields: &[(&str, &str)]) -> Page {
        let mut fields = fields.to_vec();
        fields.extend(page.form_token().map(|token| ("form_token", token)));
        let request = self.client.post(page.url.clone());
        self.send(request.body(encode_form(&fields))).await
    }

    pub async fn press(&self, page: &Page, button: &str) -> Page {
        self.submit(page, &[("action", button)]).await
    }

    /// Opens a connect link, and goes on to the vendor.
    pub async fn confirm(&self, link: &str) -> Page {
        self.press(&self.open(link).await, "connect").await
    }

    /// Sends a request as a page of its own origin would.
    pub async fn send(&self, request: reqwest::RequestBuilder) -> Page {
        let mut request = request.header("sec-fetch-site", "same-origin");
        loop {
            let cookies = Vec::from_iter(self.cookies.lock().unwrap().values().cloned());
            let response = request.header("cookie", cookies.join("; ")).send().await;
            let response = response.unwrap();
            self.keep_cookies(&response);
            let location = response.headers().get("location");
            let target = location.map(|location| location.to_str().unwrap());
            let url = response.url().join(target.unwrap_or_default()).unwrap();
            let is_followed = url.origin() == response.url().origin()
                || self.origins.contains(&url.origin().ascii_serialization());
            if target.is_some() && is_followed {
                request = self.client.get(url);
                continue;
            }
            let status = response.status().as_u16();
            let text = response.text().await.unwrap();
            let text = text.rsplit("</style>").next().unwrap().to_owned();
            return Page { status, url, text };
        }
    }

    fn keep_cookies(&self, response: &reqwest::Response) {
        let mut cookies = self.cookies.lock().unwrap();
        for header in response.headers().get_all("set-cookie") {
            let pair = header.to_str().unwrap().split(';').next().unwrap();
            match pair.split_once('=').unwrap() {
                (name, "") => cookies.remove(name),
                (name, _) => cookies.insert(name.to_owned(), pair.to_owned()),
            };
        }
    }
}
