// From an image file to a part of a message.

const TYPES_MODELS_TAKE = ["image/png", "image/jpeg", "image/gif", "image/webp"];

// A phone's photo is larger than a whole request may be, and than any model looks at.
const LARGEST_BYTES = 750_000;
const LONGEST_SIDE = 2048;

export async function imagePart(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(
      `“${file.name}” is not an image that this browser can read. Use PNG, JPEG, GIF or WebP.`,
    );
  });
  const isFit = TYPES_MODELS_TAKE.includes(file.type) && file.size <= LARGEST_BYTES;
  const url = await dataUrl(isFit ? file : await shrunk(bitmap));
  bitmap.close();
  return { type: "image_url", image_url: { url } };
}

function shrunk(bitmap) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = new OffscreenCanvas(
    Math.ceil(bitmap.width * scale),
    Math.ceil(bitmap.height * scale),
  );
  const pen = canvas.getContext("2d");
  // JPEG would turn what is transparent black.
  pen.fillStyle = "white";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.85 });
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}
