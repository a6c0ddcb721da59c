const slider = document.getElementById("slider");
slider.addEventListener("input", () => {
  const saved = Math.round((slider.value * slider.dataset.packed) / 100);
  document.getElementById("share").value = slider.value;
  document.getElementById("saved").value = saved;
  document.getElementById("left").style.width = `${100 - saved}%`;
});
